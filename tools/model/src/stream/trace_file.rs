//! A recorded program on disk: gzip over the magic, a version, and little-endian words.
//!
//! A word is an address in its low 56 bits, then a size in 6 bits, and then a kind. An instruction
//! that directly follows the last has the address 0, which compresses well.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

const MAGIC: &[u8; 12] = b"manx trace\n\0";
const VERSION: u32 = 1;
const ADDRESS: u64 = (1 << 56) - 1;
const MAX_SIZE: u64 = 63;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Kind {
    Instruction,
    Read,
    Write,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Access {
    pub(super) kind: Kind,
    pub(super) address: u64,
    pub(super) size: u64,
}

pub(super) struct Writer<W: Write> {
    output: BufWriter<GzEncoder<W>>,
    next_instruction: u64,
}

impl<W: Write> Writer<W> {
    pub(super) fn new(file: W) -> io::Result<Self> {
        let mut output =
            BufWriter::with_capacity(1 << 16, GzEncoder::new(file, Compression::fast()));
        output.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        Ok(Self { output, next_instruction: 0 })
    }

    pub(super) fn add(&mut self, Access { kind, mut address, size }: Access) -> io::Result<()> {
        let size = size.clamp(1, MAX_SIZE);
        if kind == Kind::Instruction {
            let expected =
                std::mem::replace(&mut self.next_instruction, address.wrapping_add(size));
            address = if address == expected { 0 } else { address };
        }
        self.output
            .write_all(&(((kind as u64) << 62) | (size << 56) | address & ADDRESS).to_le_bytes())
    }

    pub(super) fn finish(self) -> io::Result<()> {
        self.output.into_inner()?.finish().map(drop)
    }
}

/// `visit` is also told whether an instruction was jumped to.
pub(super) fn read(
    path: &Path,
    mut visit: impl FnMut(Access, bool) -> io::Result<()>,
) -> io::Result<()> {
    let mut input = BufReader::with_capacity(1 << 16, GzDecoder::new(File::open(path)?));
    let mut header = [0; 16];
    if input.read_exact(&mut header).is_err() || !header.starts_with(MAGIC) {
        return Err(io::Error::other("it is not a trace from `manx model record`"));
    } else if header[MAGIC.len()..] != VERSION.to_le_bytes() {
        return Err(io::Error::other(format!("this release reads traces of version {VERSION}")));
    }
    let damaged = |error| io::Error::other(format!("it is damaged or cut short ({error})"));
    let (mut bytes, mut next_instruction) = ([0; 8], 0);
    while !input.fill_buf().map_err(damaged)?.is_empty() {
        input.read_exact(&mut bytes).map_err(damaged)?;
        let word = u64::from_le_bytes(bytes);
        let kind = [Kind::Instruction, Kind::Read, Kind::Write, Kind::Write][(word >> 62) as usize];
        let (mut address, size) = (word & ADDRESS, ((word >> 56) & MAX_SIZE).max(1));
        let is_jump = kind == Kind::Instruction && address != 0;
        if kind == Kind::Instruction {
            address = if is_jump { address } else { next_instruction };
            next_instruction = address + size;
        }
        visit(Access { kind, address, size }, is_jump)?;
    }
    Ok(())
}
