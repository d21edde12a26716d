//! Decompresses layers and archives. A Docker archive does not say how its layers are compressed, so, as in other
//! runtimes, the first bytes decide.

use std::io::{self, BufRead, BufReader, Read};

const GZIP: &[u8] = &[0x1f, 0x8b];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
const BUFFER_BYTES: usize = 256 * 1024;

pub(crate) fn is_compressed(start: &[u8]) -> bool {
    start.starts_with(GZIP) || start.starts_with(ZSTD)
}

pub(crate) fn decompress<'a>(source: impl Read + 'a) -> io::Result<impl Read + 'a> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    let plain: Box<dyn Read> = match source.fill_buf()? {
        start if start.starts_with(GZIP) => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        start if start.starts_with(ZSTD) => Box::new(zstd::Decoder::with_buffer(source)?),
        _ => Box::new(source),
    };
    Ok(BufReader::with_capacity(BUFFER_BYTES, plain))
}
