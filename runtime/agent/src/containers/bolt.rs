//! Reads one value from a BoltDB file.
//!
//! The file is a tree of buckets, and each bucket is a B+ tree of pages. A writer copies the pages
//! that it changes, and then writes one of two meta pages. So a reader needs no lock, which would
//! stall the writer: what it read is sound if the newest meta page is still the same afterwards.

use std::fs::File;
use std::os::unix::fs::FileExt;

const MAGIC: usize = 0xED0C_DAED;
/// A page's id (8 bytes), flags (2), number of elements (2), and number of further pages (4).
const PAGE_HEADER: usize = 16;
/// A branch's element is its key's offset (4 bytes) and length (4), and a page's id (8). A leaf's
/// is flags, an offset, and the lengths of its key and value (4 each). Offsets count from there.
const ELEMENT: usize = 16;
/// A bucket's root page (8 bytes) and a counter (8). If the root is 0, its only page follows.
const BUCKET_HEADER: usize = 16;
const BRANCH_FLAG: usize = 1;
/// These bound the work that a damaged file can cause.
const MAX_DEPTH: usize = 16;
const MAX_NODE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
struct Meta {
    page_bytes: usize,
    root: usize,
    transaction: usize,
}

/// A little-endian number of `WIDTH` bytes.
fn number<const WIDTH: usize>(bytes: &[u8], at: usize) -> Option<usize> {
    let digits = bytes.get(at..)?.first_chunk::<WIDTH>()?;
    Some(digits.iter().rev().fold(0, |sum, &digit| sum << 8 | usize::from(digit)))
}

fn read(file: &File, at: usize, length: usize) -> Option<Vec<u8>> {
    let mut bytes = (length <= MAX_NODE_BYTES).then(|| vec![0; length])?;
    file.read_exact_at(&mut bytes, at as u64).ok().map(|()| bytes)
}

fn newest_meta(file: &File) -> Option<Meta> {
    let meta_at = |at: usize| {
        let bytes = read(file, at + PAGE_HEADER, 56)?;
        (number::<4>(&bytes, 0)? == MAGIC).then_some(Meta {
            page_bytes: number::<4>(&bytes, 8)?,
            root: number::<8>(&bytes, 16)?,
            transaction: number::<8>(&bytes, 48)?,
        })
    };
    let first = meta_at(0)?;
    [first, meta_at(first.page_bytes)?].into_iter().max_by_key(|meta| meta.transaction)
}

/// A page, with those that it overflows into.
fn read_node(file: &File, meta: Meta, id: usize) -> Option<Vec<u8>> {
    let at = id.checked_mul(meta.page_bytes)?;
    let pages = 1 + number::<4>(&read(file, at, PAGE_HEADER)?, 12)?;
    read(file, at, pages.checked_mul(meta.page_bytes)?)
}

fn search(file: &File, meta: Meta, mut node: Vec<u8>, wanted: &str) -> Option<Vec<u8>> {
    for _ in 0..MAX_DEPTH {
        let is_branch = number::<2>(&node, 8)? & BRANCH_FLAG != 0;
        // An element's key, and whatever comes after the key.
        let split = |element: usize| {
            let fields = if is_branch { element } else { element + 4 };
            let rest = node.get(element + number::<4>(&node, fields)?..)?;
            rest.split_at_checked(number::<4>(&node, fields + 4)?)
        };
        // Keys are in order, and a branch has the first key of each of its children.
        let mut elements = (0..number::<2>(&node, 10)?).map(|index| PAGE_HEADER + index * ELEMENT);
        let element =
            elements.rfind(|&at| split(at).is_some_and(|it| it.0 <= wanted.as_bytes()))?;
        if !is_branch {
            let (_, rest) = split(element).filter(|it| it.0 == wanted.as_bytes())?;
            return rest.get(..number::<4>(&node, element + 12)?).map(Vec::from);
        }
        node = read_node(file, meta, number::<8>(&node, element + 8)?)?;
    }
    None
}

/// The value of `key` in the last of `buckets`, each of which is inside the one before.
pub(super) fn get(file: &File, buckets: &[&str], key: &str) -> Option<Vec<u8>> {
    let meta = newest_meta(file)?;
    let mut node = read_node(file, meta, meta.root)?;
    for name in buckets {
        let bucket = search(file, meta, node, name)?;
        node = match number::<8>(&bucket, 0)? {
            0 => bucket.get(BUCKET_HEADER..)?.into(),
            root => read_node(file, meta, root)?,
        };
    }
    search(file, meta, node, key).filter(|_| newest_meta(file) == Some(meta))
}
