//! Re-signs S3's chunked uploads (`aws-chunked`), in which each chunk's signature depends on the previous signature.
//! Signatures are replaced in place, so the body keeps its length.

use porthole_plugin::{Result, Step, note, set_note};

use crate::signer::{Signer, digest};

const KEY_BYTES: usize = 32;
const SIGNATURE_BYTES: usize = 64;
const MAX_HEADER_BYTES: usize = 128;
const MAX_TRAILER_BYTES: usize = 16 * 1024;
const TRAILER_SIGNATURE: &str = "x-amz-trailer-signature:";
const MALFORMED: &str = "the upload's signed chunks are malformed";

/// Saves the signer and the previous signature in the request's note, for the next call of [`sign`].
pub fn save_state(Signer { key, time, scope }: &Signer, previous: &str) -> Result<()> {
    set_note(&[key, format!("{time}\n{scope}\n{previous}").as_bytes()].concat())
}

/// Re-signs all complete chunks in `bytes`.
pub fn sign(mut bytes: Vec<u8>, is_last: bool) -> Result<Step> {
    let (signer, mut previous) = load_state().ok_or("the note is lost")?;
    let (mut done, empty) = (0, digest(&[]));
    let wanted = loop {
        let rest = &mut bytes[done..];
        let Some((start, size)) = header(rest)? else { break rest.len() + 1 };
        // The final chunk is empty, and is handled together with the trailer that follows it.
        let end = if size == 0 { rest.len() } else { start + size as usize + 2 };
        match size {
            0 if rest.len() > MAX_TRAILER_BYTES => return Err(MALFORMED.into()),
            0 if !is_last => break rest.len() + 1,
            _ if end > rest.len() => break end,
            _ => {}
        }
        previous =
            signer.sign("-PAYLOAD", &[&previous, &empty, &digest(&rest[start..start + size as usize])]);
        rest[start - 2 - SIGNATURE_BYTES..start - 2].copy_from_slice(previous.as_bytes());
        if size == 0 {
            sign_trailer(&signer, &previous, &mut rest[start..])?;
        }
        done += end;
    };
    if is_last && done < bytes.len() {
        return Err(MALFORMED.into());
    }
    save_state(&signer, &previous)?;
    bytes.truncate(done);
    Ok(Step { consumed: done as u32, output: bytes, wanted: wanted as u32 })
}

fn load_state() -> Option<(Signer, String)> {
    let note = note();
    let (key, text) = note.split_at_checked(KEY_BYTES)?;
    let [time, scope, previous] = str::from_utf8(text).ok()?.lines().collect::<Vec<_>>().try_into().ok()?;
    Some((Signer { key: key.into(), time: time.into(), scope: scope.into() }, previous.into()))
}

/// Parses a chunk's header into the offset and the size of its data. Returns `None` if the header is incomplete.
fn header(bytes: &[u8]) -> Result<Option<(usize, u32)>> {
    let Some(end) = bytes.windows(2).take(MAX_HEADER_BYTES).position(|pair| pair == b"\r\n") else {
        return if bytes.len() > MAX_HEADER_BYTES { Err(MALFORMED.into()) } else { Ok(None) };
    };
    let parse = || {
        let (size, signature) = str::from_utf8(&bytes[..end]).ok()?.split_once(";chunk-signature=")?;
        u32::from_str_radix(size, 16)
            .ok()
            .filter(|size| signature.len() == SIGNATURE_BYTES && *size < 1 << 30)
    };
    Ok(Some((end + 2, parse().ok_or(MALFORMED)?)))
}

fn sign_trailer(signer: &Signer, previous: &str, trailer: &mut [u8]) -> Result<()> {
    let text = str::from_utf8(trailer).map_err(|_| MALFORMED)?;
    let Some((fields, _)) = text.split_once(TRAILER_SIGNATURE) else { return Ok(()) };
    let start = fields.len() + TRAILER_SIGNATURE.len();
    let fields: String =
        fields.lines().filter(|line| !line.is_empty()).map(|line| format!("{line}\n")).collect();
    let signature = signer.sign("-TRAILER", &[previous, &digest(fields.as_bytes())]);
    trailer.get_mut(start..start + SIGNATURE_BYTES).ok_or(MALFORMED)?.copy_from_slice(signature.as_bytes());
    Ok(())
}
