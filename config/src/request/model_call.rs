//! Requests to the model APIs of OpenAI, Anthropic and Gemini: which of them spend tokens, and how to make sure that the
//! response reports those tokens.

use percent_encoding::percent_decode_str;
use serde_json::json;

use super::details::Head;
use super::gap::{Gap, Known, require};
use super::json::{Json, Object};
use super::media_type::MediaType;
use super::parameters::Parameters;

/// Paths are matched by their endings, since compatible servers have prefixes of their own.
const COUNTED: [&str; 9] = [
    "/embeddings",
    "/interactions",
    "/responses",
    "/responses/compact",
    "/v1/messages",
    ":batchEmbedContents",
    ":embedContent",
    ":generateContent",
    ":streamGenerateContent",
];
const FREE: [&str; 9] = [
    "/cancel",
    "/conversations",
    "/count_tokens",
    "/files",
    "/input_tokens",
    "/moderations",
    ":cancel",
    ":computeTokens",
    ":countTokens",
];
/// With these, Google's APIs leave out the usage, or respond with something other than JSON.
const RESHAPING_PARAMETERS: [&str; 6] = ["fields", "$fields", "callback", "$callback", "$httpMethod", "$ct"];
const OUTPUT_LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
const USUAL_OUTPUT_TOKENS: u64 = 4096;
const MAX_MODEL_CHARS: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelEndpoint {
    Free,
    /// OpenAI's completions and chat completions, whose streams report usage only if the request asks.
    Completions,
    /// The other endpoints whose responses report usage.
    Generation,
}

impl ModelEndpoint {
    /// Fails for a request that may spend tokens without reporting them, such as a batch job or a WebSocket.
    pub fn of(method: &str, has_override: bool, Head { uri, headers }: Head<'_>) -> Known<Self> {
        require(!headers.contains_key(http::header::UPGRADE), "a WebSocket's tokens cannot be counted")?;
        let (path, parameters) = (
            percent_decode_str(uri.path()).decode_utf8_lossy(),
            Parameters::new(uri.query().unwrap_or_default()),
        );
        let is_plain =
            !path.contains(['%', ';', '\\', '?', '#', '\0']) && !path.contains("/.") && !has_override;
        require(is_plain, "a server could read its method or path in another way")?;
        let ends_in = |endings: &[&str]| endings.iter().any(|ending| path.ends_with(ending));
        let endpoint = match method {
            "GET" | "HEAD" | "DELETE" | "OPTIONS" if parameters.values("$httpMethod").texts.is_empty() => {
                return Ok(Self::Free);
            }
            _ if ends_in(&FREE) => return Ok(Self::Free),
            _ if ends_in(&["/completions"]) => Self::Completions,
            _ if ends_in(&COUNTED) => Self::Generation,
            _ => return Err(Gap::Unreadable("this endpoint does not report the tokens that it spends")),
        };
        let mut formats = ["alt", "$alt"].into_iter().flat_map(|name| parameters.values(name).texts);
        let keeps_usage = RESHAPING_PARAMETERS.iter().all(|name| parameters.values(name).texts.is_empty())
            && formats.all(|format| format == "json" || format == "sse")
            && !headers.contains_key("x-goog-fieldmask");
        require(keeps_usage, "a field mask or another response format would hide its usage")
            .map(|()| endpoint)
    }
}

#[derive(Debug, Default)]
pub struct ModelCall {
    pub model: Option<String>,
    /// The most output that the request asks for, or a usual amount if it does not say.
    pub output_tokens: u64,
    /// The body with `stream_options.include_usage` set, if the stream would otherwise report no usage.
    pub body_with_usage: Option<String>,
}

impl ModelCall {
    pub fn read(endpoint: ModelEndpoint, Head { uri, headers }: Head<'_>, body: &[u8]) -> Known<Self> {
        let request = MediaType::of(headers)?.parse_json(body)?.object();
        let request = request.ok_or(Gap::Unreadable("its body is not a JSON object"))?;
        // Servers take "true" and 1 for true.
        let is_on = |key| Ok(request.get(key)?.is_some_and(|value| value.source() != "false"));
        require(!is_on("background")?, "a call in the background does not report its tokens")?;

        let in_path = || Some(uri.path().rsplit_once("/models/")?.1.split([':', '%']).next()?.to_owned());
        let model = request.get("model")?.and_then(Json::string).or_else(in_path);
        let limit = OUTPUT_LIMITS.iter().find_map(|key| request.get(key).ok()??.read());
        let of_gemini =
            || request.get("generationConfig").ok()??.object()?.get("maxOutputTokens").ok()??.read();
        let is_stream = endpoint == ModelEndpoint::Completions && is_on("stream")?;
        Ok(Self {
            model: model.map(|model| Self::model_name(&model)),
            output_tokens: limit.or_else(of_gemini).unwrap_or(USUAL_OUTPUT_TOKENS),
            body_with_usage: if is_stream { ask_for_usage(&request)? } else { None },
        })
    }

    /// Makes a name from a guest or an upstream fit for storing.
    pub fn model_name(name: &str) -> String {
        name.chars().filter(|char| !char.is_control()).take(MAX_MODEL_CHARS).collect()
    }
}

fn ask_for_usage(request: &Object<'_>) -> Known<Option<String>> {
    let options = request.get("stream_options")?.and_then(Json::object).unwrap_or(Object(Vec::new()));
    if options.get("include_usage")?.is_some_and(|value| value.source() == "true") {
        return Ok(None);
    }
    let body = options
        .with("include_usage", &json!(true))
        .and_then(|options| request.with("stream_options", &options));
    Ok(Some(body.ok_or(Gap::Unreadable("its `stream_options` cannot be set"))?.get().into()))
}
