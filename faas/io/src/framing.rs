//! The messages that nodes send each other: a 32-bit length, and then a postcard value.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

const MAX_FRAME_BYTES: u32 = 256 << 20;

pub fn frame(value: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(value, vec![0; 4]).expect("messages have known lengths");
    let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

pub async fn read_frame<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let length = reader.read_u32_le().await?;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other("a frame is too large"));
    }
    let mut body = vec![0; length as usize];
    reader.read_exact(&mut body).await?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
