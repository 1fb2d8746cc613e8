//! Bytes that wait for a socket.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncWrite;

use super::LARGE_BYTES;

/// Small frames are copied together, to leave in one write. Large ones are shared.
#[derive(Debug, Default)]
pub struct Outbox {
    chunks: VecDeque<Bytes>,
    chunk_bytes: usize,
    tail: BytesMut,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.chunk_bytes + self.tail.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn push(&mut self, bytes: &Bytes) {
        if bytes.len() >= LARGE_BYTES || self.tail.len() >= LARGE_BYTES {
            let tail = std::mem::take(&mut self.tail).freeze();
            self.push_chunk(tail);
        }
        if bytes.len() >= LARGE_BYTES {
            self.push_chunk(bytes.clone());
        } else {
            self.tail.extend_from_slice(bytes);
        }
    }

    /// Requests are always encoded afresh, so Redis sees the words that the service checked.
    pub fn push_request(&mut self, words: &[Bytes]) {
        self.push_header(b"*", words.len());
        for word in words {
            self.push_header(b"$", word.len());
            self.push(word);
            self.tail.extend_from_slice(b"\r\n");
        }
    }

    pub fn poll_flush(
        &mut self,
        context: &mut Context<'_>,
        stream: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        let mut write = |bytes: &[u8]| match Pin::new(&mut *stream).poll_write(context, bytes) {
            Poll::Ready(Ok(0)) => Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            other => other,
        };
        while let Some(chunk) = self.chunks.front_mut() {
            let written = ready!(write(chunk))?;
            chunk.advance(written);
            self.chunk_bytes -= written;
            if chunk.is_empty() {
                self.chunks.pop_front();
            }
        }
        while !self.tail.is_empty() {
            let written = ready!(write(&self.tail))?;
            self.tail.advance(written);
        }
        Poll::Ready(Ok(()))
    }

    fn push_chunk(&mut self, chunk: Bytes) {
        if !chunk.is_empty() {
            self.chunk_bytes += chunk.len();
            self.chunks.push_back(chunk);
        }
    }

    fn push_header(&mut self, kind: &[u8], count: usize) {
        self.tail.extend_from_slice(kind);
        self.tail.extend_from_slice(itoa::Buffer::new().format(count).as_bytes());
        self.tail.extend_from_slice(b"\r\n");
    }
}
