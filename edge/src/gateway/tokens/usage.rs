//! Finds the token counts in a model API's response as it streams by, in OpenAI's, Anthropic's and Gemini's formats.
//!
//! Only counts at the API's own places in the JSON are taken, since a guest can make a model write anything elsewhere.

use std::collections::HashMap;

use actson::feeder::PushJsonFeeder;
use actson::{JsonEvent, JsonParser};

/// The parser holds one string at a time, and a generated image is one string.
const MAX_VALUE_BYTES: usize = 32 << 20;
const DATA: &[u8] = b"data:";

/// For each format, the fields that add up to the input, and those that add up to the output.
const FORMATS: [(&[&str], &[&str]); 4] = [
    (&["prompt_tokens"], &["completion_tokens"]),
    (&["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"], &["output_tokens"]),
    (&["promptTokenCount", "toolUsePromptTokenCount"], &["candidatesTokenCount", "thoughtsTokenCount"]),
    (&["total_input_tokens", "total_tool_use_tokens"], &["total_output_tokens", "total_thought_tokens"]),
];
const TOTALS: [&str; 2] = ["total_tokens", "totalTokenCount"];
/// The keys of generated text, from which output is estimated if the API reports none.
const TEXTS: [&str; 6] = ["arguments", "content", "delta", "partial_json", "text", "thinking"];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Tokens {
    pub(super) input: u64,
    pub(super) output: u64,
}

pub(super) struct UsageScanner {
    /// For an event stream: the first bytes of the current line.
    line_start: Option<Vec<u8>>,
    parser: JsonParser<PushJsonFeeder>,
    /// The key at each level of objects. `None` once the message has turned out not to be JSON, as `[DONE]` is not.
    keys: Option<Vec<String>>,
    value_bytes: usize,
    /// Counts in a stream are cumulative, so the highest is kept.
    counts: Counts,
    /// Anthropic leaves compaction and advisors out of its counts, but lists every step.
    steps: Counts,
    steps_in_message: Counts,
    /// OpenAI reports generated images apart.
    tools: Counts,
    pub(super) model: Option<String>,
    pub(super) text_bytes: u64,
    /// Whether counts have been seen besides the provisional ones with which Anthropic starts a stream.
    pub(super) has_usage: bool,
}

#[derive(Default)]
struct Counts(HashMap<&'static str, u64>);

impl Tokens {
    pub(super) fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }

    pub(super) fn max(self, other: Self) -> Self {
        Self { input: self.input.max(other.input), output: self.output.max(other.output) }
    }
}

impl Counts {
    /// `None` for a field that is a part of another, such as `reasoning_tokens`.
    fn field(&mut self, name: &str) -> Option<&mut u64> {
        let mut known = FORMATS.iter().flat_map(|(input, output)| input.iter().chain(*output)).chain(&TOTALS);
        Some(self.0.entry(known.find(|known| **known == name)?).or_default())
    }

    fn raise(&mut self, name: &str, count: u64) {
        self.field(name).into_iter().for_each(|field| *field = count.max(*field));
    }

    fn tokens(&self) -> Tokens {
        let sum = |names: &[&str]| {
            names.iter().filter_map(|name| self.0.get(name)).copied().fold(0, u64::saturating_add)
        };
        let formats = FORMATS.iter().map(|(input, output)| Tokens { input: sum(input), output: sum(output) });
        let Tokens { input, output } = formats.fold(Tokens::default(), Tokens::max);
        // Some compatible servers count reasoning only in the total.
        Tokens { input, output: output.max(sum(&TOTALS).saturating_sub(input)) }
    }
}

impl UsageScanner {
    pub(super) fn new(is_event_stream: bool) -> Self {
        let (counts, steps, steps_in_message, tools) = Default::default();
        Self {
            line_start: is_event_stream.then(Vec::new),
            parser: JsonParser::new(PushJsonFeeder::new()),
            keys: Some(Vec::new()),
            value_bytes: 0,
            counts,
            steps,
            steps_in_message,
            tools,
            model: None,
            text_bytes: 0,
            has_usage: false,
        }
    }

    pub(super) fn reported(&self) -> Tokens {
        let (own, tools) = (self.counts.tokens().max(self.steps.tokens()), self.tools.tokens());
        Tokens {
            input: own.input.saturating_add(tools.input),
            output: own.output.saturating_add(tools.output),
        }
    }

    pub(super) fn scan(&mut self, chunk: &[u8]) {
        let Some(mut start) = self.line_start.take() else { return self.scan_json(chunk) };
        for line in chunk.split_inclusive(|byte| *byte == b'\n') {
            let (more, rest) = line.split_at(line.len().min(DATA.len() - start.len()));
            start.extend(more);
            if start == DATA {
                self.scan_json(rest);
            }
            if line.ends_with(b"\n") && std::mem::take(&mut start).trim_ascii().is_empty() {
                self.parser = JsonParser::new(PushJsonFeeder::new());
                (self.keys, self.steps_in_message) = (Some(Vec::new()), Counts::default());
            }
        }
        self.line_start = Some(start);
    }

    fn scan_json(&mut self, mut text: &[u8]) {
        while let Some(mut keys) = self.keys.take() {
            match self.parser.next_event() {
                Ok(Some(JsonEvent::NeedMoreInput)) if text.is_empty() => return self.keys = Some(keys),
                Ok(Some(JsonEvent::NeedMoreInput)) if self.value_bytes <= MAX_VALUE_BYTES => {
                    let pushed = self.parser.feeder.push_bytes(text);
                    (text, self.value_bytes) = (&text[pushed..], self.value_bytes + pushed);
                }
                Ok(Some(JsonEvent::NeedMoreInput) | None) | Err(_) => return,
                Ok(Some(event)) => self.on_event(event, &mut keys),
            }
            self.keys = Some(keys);
        }
    }

    fn on_event(&mut self, event: JsonEvent, keys: &mut Vec<String>) {
        self.value_bytes = 0;
        let text = self.parser.current_str().unwrap_or_default();
        let is_model = matches!(without_envelope(keys), [key] if key == "model" || key == "modelVersion");
        match (event, keys.last_mut()) {
            (JsonEvent::StartObject, _) => keys.push(String::new()),
            (JsonEvent::EndObject, _) => drop(keys.pop()),
            (JsonEvent::FieldName, Some(key)) => text.clone_into(key),
            (JsonEvent::ValueString, Some(key)) if TEXTS.contains(&key.as_str()) => {
                self.text_bytes += text.len() as u64
            }
            (JsonEvent::ValueString, _) if is_model => text.clone_into(self.model.get_or_insert_default()),
            (JsonEvent::ValueInt, _) => text.parse().into_iter().for_each(|count| self.on_count(keys, count)),
            _ => {}
        }
    }

    fn on_count(&mut self, keys: &[String], count: u64) {
        match without_envelope(keys) {
            [usage, name] if usage == "usage" || usage == "usageMetadata" => {
                self.counts.raise(name, count);
                self.has_usage |= keys[0] != "message";
            }
            [usage, steps, name] if usage == "usage" && steps == "iterations" => {
                if let Some(sum) = self.steps_in_message.field(name) {
                    *sum = sum.saturating_add(count);
                    self.steps.raise(name, *sum);
                }
            }
            [usage, _, name] if usage == "tool_usage" => self.tools.raise(name, count),
            _ => {}
        }
    }
}

/// An event of a stream may wrap the object that a response without streaming would be.
fn without_envelope(keys: &[String]) -> &[String] {
    match keys {
        [envelope, rest @ ..] if ["interaction", "message", "response"].contains(&envelope.as_str()) => rest,
        _ => keys,
    }
}

#[cfg(any(test, fuzzing))]
pub(super) mod invariants {
    use super::*;

    /// The counts do not depend on where chunks end, and never fall.
    pub(crate) fn check(bytes: &[u8]) {
        for is_event_stream in [false, true] {
            let count = |chunk_bytes: usize| {
                let mut scanner = UsageScanner::new(is_event_stream);
                for chunk in bytes.chunks(chunk_bytes) {
                    let before = scanner.reported().total();
                    scanner.scan(chunk);
                    assert!(scanner.reported().total() >= before);
                }
                (scanner.reported(), scanner.text_bytes, scanner.has_usage, scanner.model)
            };
            assert_eq!(count(1), count(usize::MAX));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_is_counted_wherever_its_chunks_end() {
        let anthropic = concat!(
            "event: message_start\n",
            r#"data: {"message":{"model":"m","usage":{"input_tokens":6,"cache_read_input_tokens":4,"output_tokens":1}}}"#,
            "\n\n",
            r#"data: {"usage":{"input_tokens":null,"output_tokens":2,"cache_creation":{"input_tokens":99}}}"#,
            "\n\n",
        );
        let steps = r#"{"model":"m","usage":{"input_tokens":3,"output_tokens":1,"iterations":[{"input_tokens":7,"output_tokens":1},{"input_tokens":3,"output_tokens":1}]}}"#;
        for body in [
            anthropic,
            steps,
            "data: {\"model\":\"m\",\"usage\":null}\n\ndata: [DONE]\n\ndata:{\"usage\":\ndata:{\"prompt_tokens\":10,\"completion_tokens\":2}}\n\n",
            r#"{"model":"m","usage":{"prompt_tokens":10,"completion_tokens":1,"total_tokens":12}}"#,
            r#"{"content":[{"input":{"usage":{"input_tokens":99},"model":"x"}}],"model":"m","usage":{"input_tokens":10,"output_tokens":2}}"#,
            r#"{"response":{"model":"m","usage":{"input_tokens":9,"output_tokens":1},"tool_usage":{"image_gen":{"input_tokens":1,"output_tokens":1}}}}"#,
            r#"[{"modelVersion":"m","usageMetadata":{"promptTokenCount":10}},{"usageMetadata":{"promptTokenCount":10,"candidatesTokenCount":1,"thoughtsTokenCount":1}}]"#,
            "data: {\"modelVersion\":\"m\",\"text\":\"\\ud83d\\ude00 é\",\"usageMetadata\":{\"promptTokenCount\":10,\"totalTokenCount\":12}}\r\n\r\n",
        ] {
            invariants::check(body.as_bytes());
            let mut scanner = UsageScanner::new(body.contains("data:"));
            scanner.scan(body.as_bytes());
            let found = (scanner.reported(), scanner.model.as_deref(), scanner.has_usage);
            assert_eq!(found, (Tokens { input: 10, output: 2 }, Some("m"), true), "{body}");
        }
    }
}
