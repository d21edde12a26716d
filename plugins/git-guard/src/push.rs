//! Git's receive-pack protocol: parses the ref updates that start a push, and builds the status report that rejects
//! them.

/// The payload limit of a packet under the `side-band` capability, which also suits `side-band-64k`.
const BAND_BYTES: usize = 995;
const MAX_NAME_BYTES: usize = 4096;
const FLUSH: &[u8] = b"0000";

pub struct Push<'a> {
    pub commands: Vec<Command<'a>>,
    capabilities: Vec<&'a str>,
}

pub struct Command<'a> {
    pub name: &'a str,
    pub is_deletion: bool,
}

pub enum ParseError {
    Incomplete,
    Signed,
    Malformed,
}

impl<'a> Push<'a> {
    pub fn read(mut body: &'a [u8]) -> Result<Self, ParseError> {
        let mut push = Self { commands: Vec::new(), capabilities: Vec::new() };
        while let Some(line) = next_packet(&mut body)? {
            let (line, capabilities) = line
                .strip_suffix('\n')
                .unwrap_or(line)
                .split_once('\0')
                .unwrap_or((line.trim_end_matches('\n'), ""));
            push.capabilities.extend(capabilities.split(' '));
            let is_id =
                |id: &str| matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
            let is_name = |name: &str| name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control);
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["shallow", id] if is_id(id) => {}
                ["push-cert"] => return Err(ParseError::Signed),
                [old, new, name] if is_id(old) && is_id(new) && is_name(name) => {
                    push.commands.push(Command { name, is_deletion: new.bytes().all(|digit| digit == b'0') })
                }
                _ => return Err(ParseError::Malformed),
            }
        }
        Ok(push)
    }

    /// Builds a report that every ref update has failed, since none is forwarded. Returns `None` if the client did not
    /// ask for `report-status`.
    pub fn report(&self, refusals: &[Option<String>]) -> Option<Vec<u8>> {
        let has = |start: &str| self.capabilities.iter().any(|capability| capability.starts_with(start));
        let lines = self.commands.iter().zip(refusals).map(|(command, refusal)| {
            format!(
                "ng {} {}\n",
                command.name,
                refusal.as_deref().unwrap_or("another part of this push is not allowed")
            )
        });
        let mut report: Vec<u8> = ["unpack ok\n".into()]
            .into_iter()
            .chain(lines)
            .flat_map(|line| packet(line.as_bytes()))
            .collect();
        report.extend(FLUSH);
        if has("side-band") {
            report = report.chunks(BAND_BYTES).flat_map(|part| packet(&[&[1], part].concat())).collect();
            report.extend(FLUSH);
        }
        has("report-status").then_some(report)
    }
}

/// Reads one pkt-line. Returns `None` for the flush packet that ends the list.
fn next_packet<'a>(body: &mut &'a [u8]) -> Result<Option<&'a str>, ParseError> {
    let digits = body.get(..4).ok_or(ParseError::Incomplete)?;
    let length = digits
        .iter()
        .try_fold(0, |length, digit| Some(length * 16 + char::from(*digit).to_digit(16)? as usize));
    match length {
        Some(0) => Ok(None),
        Some(length @ 5..) => {
            let (packet, rest) = body.split_at_checked(length).ok_or(ParseError::Incomplete)?;
            *body = rest;
            str::from_utf8(&packet[4..]).map(Some).map_err(|_| ParseError::Malformed)
        }
        _ => Err(ParseError::Malformed),
    }
}

fn packet(payload: &[u8]) -> Vec<u8> {
    [format!("{:04x}", payload.len() + 4).as_bytes(), payload].concat()
}
