//! Measures how deep JSON nests, 64 bytes at a time.

use std::arch::x86_64::{_mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_set1_epi8};

const BLOCK_BYTES: usize = 64;

/// Follows where strings begin and end.
#[derive(Default)]
pub(super) struct Strings {
    is_inside: bool,
    is_escaped: bool,
}

impl Strings {
    pub(super) fn is_outside_after(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' => self.is_escaped = self.is_inside,
            b'"' => self.is_inside = !self.is_inside,
            _ => {}
        }
        !self.is_inside
    }
}

/// A bit for each place in the block that has this character.
fn places_of(character: u8, block: &[u8; BLOCK_BYTES]) -> u64 {
    let in_part = |part: &[u8]| {
        // SAFETY: every x86-64 CPU has SSE2, and the part has the 16 bytes that are loaded.
        let found = unsafe {
            let wanted = _mm_set1_epi8(i8::from_ne_bytes([character]));
            _mm_movemask_epi8(_mm_cmpeq_epi8(_mm_loadu_si128(part.as_ptr().cast()), wanted))
        };
        u64::from(found.unsigned_abs())
    };
    block.chunks_exact(16).rev().fold(0, |higher, part| higher << 16 | in_part(part))
}

pub(super) fn exceeds(mut text: &[u8], max_depth: usize) -> bool {
    if text.len() <= max_depth {
        return false;
    }
    let (mut strings, mut depth) = (Strings::default(), 0_usize);
    while !text.is_empty() {
        let piece;
        (piece, text) = text.split_at(text.len().min(BLOCK_BYTES));
        let plain = <&[u8; BLOCK_BYTES]>::try_from(piece)
            .ok()
            .filter(|it| !strings.is_escaped && places_of(b'\\', it) == 0);
        // Blocks with an escape, or that might reach the limit, are taken a byte at a time.
        if let Some(block) = plain.filter(|_| depth + BLOCK_BYTES <= max_depth) {
            // Each bit becomes the parity of the quotes up to it, and so is set inside a string.
            let quotes = places_of(b'"', block) ^ u64::from(strings.is_inside);
            let inside =
                [1, 2, 4, 8, 16, 32].iter().fold(quotes, |bits, shift| bits ^ bits << shift);
            let count = |[one, other]: [u8; 2]| {
                ((places_of(one, block) | places_of(other, block)) & !inside).count_ones() as usize
            };
            depth = (depth + count(*b"[{")).saturating_sub(count(*b"]}"));
            strings.is_inside = inside >> 63 == 1;
            continue;
        }
        for &byte in piece.iter().filter(|&&byte| strings.is_outside_after(byte)) {
            match byte {
                b'[' | b'{' if depth == max_depth => return true,
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_depth_is_exact_wherever_strings_and_escapes_fall() {
        let mut random = fastrand::Rng::with_seed(1);
        let strings = [r#""]]}}","#, r#""[[{{","#, r#""\\","#, r#""\"]","#, "1,", "[],"];
        for _ in 0..300 {
            let (depth, kinds) = (random.usize(70..200), random.usize(2..=strings.len()));
            let mut text = String::new();
            for _ in 0..depth - 1 {
                text.push('[');
                (0..random.usize(..4)).for_each(|_| text.push_str(strings[random.usize(..kinds)]));
            }
            text += &format!("[]{}", "]".repeat(depth - 1));
            assert!(exceeds(text.as_bytes(), depth - 1) && !exceeds(text.as_bytes(), depth));
        }
    }
}
