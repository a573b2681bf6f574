//! Reads a paid call in OpenAI's form, and writes it out again with a limit on its answer.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use gpumart_protocol::printable;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::{RawValue, to_raw_value};

/// An answer's limit, if its call names none. All of it is signed for in advance.
const DEFAULT_MAX_TOKENS: u64 = 8192;
const LEAST_DEFAULT_TOKENS: u64 = 64;
/// Several times what any real text has.
const MAX_BYTES_PER_TOKEN: u64 = 24;
/// The stop strings are counted along with each answer.
const MAX_STOP_BYTES: usize = 2048;
/// The most answers to one call.
const MAX_CHOICES: u64 = 128;
const MAX_INPUTS: usize = 2048;

/// What is passed on. Servers take many more parameters, with which a caller could lift the limit
/// that it has paid for (`n_predict`, `best_of`), pick an adapter, or run a template of its own.
const PASSED_ON: [&str; 30] = [
    "chat_template_kwargs",
    "dimensions",
    "echo",
    "encoding_format",
    "frequency_penalty",
    "ignore_eos",
    "input",
    "logit_bias",
    "logprobs",
    "messages",
    "min_p",
    "min_tokens",
    "n",
    "parallel_tool_calls",
    "presence_penalty",
    "prompt",
    "reasoning_effort",
    "repeat_penalty",
    "repetition_penalty",
    "response_format",
    "seed",
    "stop",
    "temperature",
    "tool_choice",
    "tools",
    "top_k",
    "top_logprobs",
    "top_p",
    "typical_p",
    "verbosity",
];
/// These change no answer, and a seller need not see them.
const DROPPED: [&str; 7] = [
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// The routes that are sold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Route {
    Chat,
    Completions,
    Embeddings,
}

impl Route {
    /// All three.
    pub const ALL: [Self; 3] = [Self::Chat, Self::Completions, Self::Embeddings];

    /// Its path below a base URL.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Completions => "/completions",
            Self::Embeddings => "/embeddings",
        }
    }
}

/// A call that cannot be served as it is. Its message may quote the call, so it is never logged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadCall {
    /// OpenAI's code for the fault.
    pub code: &'static str,
    /// The parameter at fault.
    pub param: Option<String>,
    /// The cause, in words.
    pub message: String,
}

impl BadCall {
    fn at(param: &str, code: &'static str, why: impl std::fmt::Display) -> Self {
        let param = printable(param);
        Self { code, message: format!("`{param}` {why}"), param: Some(param) }
    }
}

/// What a message or a prompt holds.
#[derive(Debug, Clone, Deserialize)]
#[serde(untagged)]
pub(crate) enum Text {
    Plain(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "text, token ids, or a list of either")]
enum Texts {
    One(Text),
    Several(Vec<Text>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a message's content as text, or as a list of parts")]
enum Content {
    Plain(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
}

#[derive(Deserialize)]
struct Spoken {
    role: String,
    content: Option<Content>,
}

/// One message of a chat.
#[derive(Debug)]
pub(crate) struct Message {
    pub(crate) json: Box<RawValue>,
    pub(crate) is_answer: bool,
    pub(crate) text: String,
    /// Its other fields as JSON, such as tool calls, if it has any.
    pub(crate) rest: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// A call's parameters. Each is kept as it was written, since the order of a schema's keys changes the answer.
#[derive(Debug, Default)]
struct Fields(BTreeMap<String, Box<RawValue>>);

impl Fields {
    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, BadCall> {
        let read = |raw: &RawValue| serde_json::from_str(raw.get());
        let bad = |why: serde_json::Error| {
            let why = why.to_string();
            let cause = printable(why.rsplit_once(" at line ").map_or(&why, |it| it.0));
            BadCall::at(name, "invalid_value", format!("cannot be read: {cause}"))
        };
        self.0.get(name).map(|it| read(it).map_err(bad)).transpose()
    }

    fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, BadCall> {
        self.get(name)?.ok_or_else(|| BadCall::at(name, "missing_required_parameter", "is missing"))
    }
}

/// A call to a model.
#[derive(Debug)]
pub struct Call {
    /// Its route.
    pub route: Route,
    /// The model, as its caller names it.
    pub model: String,
    /// Whether the answer is a stream of events.
    pub is_streamed: bool,
    /// Whether the stream is to end in an event with usage and no choices.
    pub includes_usage: bool,
    /// How many answers it asks for in all.
    pub choices: u64,
    /// Its `provider` parameter, which steers the choice of a seller.
    pub steering: Option<Box<RawValue>>,
    max_tokens: Option<u64>,
    pub(crate) messages: Vec<Message>,
    pub(crate) prompts: Vec<Text>,
    fields: Fields,
}

impl Call {
    /// Reads a request's body.
    pub fn read(route: Route, body: &[u8]) -> Result<Self, BadCall> {
        let unread = |why: serde_json::Error| BadCall {
            code: "invalid_json",
            param: None,
            message: format!("the body is no JSON object: {}", printable(&why.to_string())),
        };
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields = Fields(serde_json::from_slice(body).map_err(unread)?);
        fields.0.retain(|name, value| value.get() != "null" && !DROPPED.contains(&&**name));
        // Some servers read -1 as no limit.
        let limit = |name| match fields.get::<i64>(name)? {
            Some(0) => Err(BadCall::at(name, "invalid_value", "must be at least 1")),
            stated => Ok(stated.and_then(|it| u64::try_from(it).ok())),
        };
        let mut call = Self {
            route,
            model: fields.require("model")?,
            is_streamed: fields.get("stream")? == Some(true) && route != Route::Embeddings,
            includes_usage: fields
                .get("stream_options")?
                .is_some_and(|it: StreamOptions| it.include_usage == Some(true)),
            choices: fields.get("n")?.unwrap_or(1),
            max_tokens: limit("max_completion_tokens")?.or(limit("max_tokens")?),
            steering: fields.0.remove("provider"),
            messages: Vec::new(),
            prompts: Vec::new(),
            fields,
        };
        for own in ["model", "stream", "stream_options", "max_tokens", "max_completion_tokens"] {
            call.fields.0.remove(own);
        }
        let source = match route {
            Route::Chat => "messages",
            Route::Completions => "prompt",
            Route::Embeddings => "input",
        };
        // A second source of text would be read by some servers, and counted by nobody.
        let is_foreign =
            |name: &str| name != source && ["messages", "prompt", "input"].contains(&name);
        if let Some(name) =
            call.fields.0.keys().find(|it| !PASSED_ON.contains(&it.as_str()) || is_foreign(it))
        {
            return Err(BadCall::at(
                name,
                "unknown_parameter",
                "is not a parameter that sellers take here",
            ));
        }
        if call.field("stop").is_some_and(|it| it.len() > MAX_STOP_BYTES) {
            return Err(BadCall::at(
                "stop",
                "invalid_value",
                format!("is over {MAX_STOP_BYTES} bytes"),
            ));
        }
        call.check_template_arguments()?;
        call.read_source(source)?;
        Ok(call)
    }

    /// vLLM hands these to the code that renders, where some names replace the template or the chat.
    fn check_template_arguments(&self) -> Result<(), BadCall> {
        const NAME: &str = "chat_template_kwargs";
        let arguments: BTreeMap<String, serde_json::Value> =
            self.fields.get(NAME)?.unwrap_or_default();
        let is_switch = |(name, value): (&String, &serde_json::Value)| {
            (name.contains("think") || name.contains("reasoning"))
                && (value.is_boolean()
                    || value.is_number()
                    || value.as_str().is_some_and(|it| it.len() <= 16))
        };
        let why = "takes only switches for thinking and reasoning, such as `enable_thinking`";
        arguments
            .iter()
            .all(is_switch)
            .then_some(())
            .ok_or_else(|| BadCall::at(NAME, "invalid_value", why))
    }

    fn read_source(&mut self, source: &str) -> Result<(), BadCall> {
        let bad = |why: String| BadCall::at(source, "invalid_value", why);
        if self.route == Route::Chat {
            let spoken: Vec<Spoken> = self.fields.require(source)?;
            for (Spoken { role, content }, json) in
                spoken.into_iter().zip(self.fields.require::<Vec<Box<RawValue>>>(source)?)
            {
                let text_of = |Part { r#type, text }| {
                    let why = || {
                        format!(
                            "has a part of type `{}`: only text is sold, since only text can be counted",
                            printable(&r#type)
                        )
                    };
                    text.filter(|_| r#type == "text").ok_or_else(|| bad(why()))
                };
                let text = match content {
                    Some(Content::Parts(parts)) => {
                        parts.into_iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n")
                    }
                    Some(Content::Plain(text)) => text,
                    None => String::new(),
                };
                // Whatever a server can read of a message must be read here too, or it would go uncounted.
                let mut rest: serde_json::Map<_, _> = serde_json::from_str(RawValue::get(&json))
                    .map_err(|_| bad("has a number or a nesting that is out of range".into()))?;
                rest.retain(|name, value| {
                    !["role", "content"].contains(&name.as_str()) && !value.is_null()
                });
                let rest = if rest.is_empty() {
                    String::new()
                } else {
                    serde_json::Value::from(rest).to_string()
                };
                self.messages.push(Message { json, is_answer: role == "assistant", text, rest });
            }
        } else {
            self.prompts = match self.fields.require(source)? {
                Texts::One(Text::Ids(none)) if none.is_empty() => Vec::new(),
                Texts::One(text) => vec![text],
                Texts::Several(texts) => texts,
            };
        }
        if (self.messages.is_empty() && self.prompts.is_empty()) || self.prompts.len() > MAX_INPUTS
        {
            return Err(bad(format!("is empty, or has over {MAX_INPUTS} texts")));
        }
        let all = self.choices.saturating_mul(self.prompts.len().max(1) as u64);
        self.choices = match self.route {
            Route::Embeddings => 0,
            _ if (1..=MAX_CHOICES).contains(&all) => all,
            _ => {
                return Err(BadCall::at(
                    "n",
                    "invalid_value",
                    format!("must come to 1 to {MAX_CHOICES} answers"),
                ));
            }
        };
        Ok(())
    }

    pub(crate) fn field(&self, name: &str) -> Option<&str> {
        self.fields.0.get(name).map(|it| it.get())
    }

    /// The most tokens that each answer may have in a `context`, after the longest prompt, whose
    /// tokens are between `fewest` and `most`.
    pub fn limit(&self, [fewest, most]: [u64; 2], context: u64) -> Result<u64, BadCall> {
        // vLLM refuses a call whose prompt and limit together pass its context.
        let usual = DEFAULT_MAX_TOKENS.min(context.saturating_sub(most).max(LEAST_DEFAULT_TOKENS));
        let wanted = if self.choices == 0 { 0 } else { self.max_tokens.unwrap_or(usual) };
        if fewest + wanted.min(1) > context {
            return Err(self.too_long(format!("has {fewest} tokens"), context));
        }
        Ok(wanted.min(context - fewest))
    }

    /// Refuses a prompt that is far too long for a `context`, without the work of counting it.
    pub fn check_size(&self, context: u64) -> Result<(), BadCall> {
        let texts =
            self.prompts.iter().map(|it| if let Text::Plain(text) = it { text.len() } else { 0 });
        let chat = ["messages", "tools"].iter().filter_map(|it| self.field(it)).map(str::len).sum();
        match texts.fold(chat, usize::max) as u64 {
            bytes if bytes > (context + 64) * MAX_BYTES_PER_TOKEN => {
                Err(self.too_long(format!("has {bytes} bytes"), context))
            }
            _ => Ok(()),
        }
    }

    fn too_long(&self, how: String, context: u64) -> BadCall {
        BadCall {
            code: "context_length_exceeded",
            param: Some(if self.route == Route::Chat { "messages" } else { "prompt" }.into()),
            message: format!(
                "the prompt {how}, and this model's maximum context length is {context} tokens with the answer"
            ),
        }
    }

    /// Whether it names its own limit.
    pub fn has_limit(&self) -> bool {
        self.max_tokens.is_some()
    }

    /// The body to send on, for the server that calls the model `model`.
    pub fn body(&self, model: &str, limit: u64) -> Vec<u8> {
        fn raw(value: impl Serialize) -> Box<RawValue> {
            to_raw_value(&value).expect("it has a JSON form")
        }
        let own = [
            Some(("model", raw(model))),
            (self.choices > 0).then(|| ("max_tokens", raw(limit))),
            self.is_streamed.then(|| ("stream", raw(true))),
            self.is_streamed
                .then(|| ("stream_options", raw(serde_json::json!({ "include_usage": true })))),
        ];
        let passed = self.fields.0.iter().map(|(name, value)| (name.as_str(), value));
        let all = BTreeMap::from_iter(
            passed.chain(own.iter().flatten().map(|(name, value)| (*name, value))),
        );
        serde_json::to_vec(&all).expect("it has a JSON form")
    }

    /// What names this turn of a conversation, and the turn before it if there was one.
    pub fn turns(&self) -> (u64, Option<u64>) {
        let hash = |messages: &[Message]| {
            let mut hasher = DefaultHasher::new();
            (&self.model, Vec::from_iter(messages.iter().map(|it| &it.text))).hash(&mut hasher);
            hasher.finish()
        };
        let earlier =
            self.messages.iter().rposition(|it| it.is_answer).map(|at| hash(&self.messages[..at]));
        (hash(&self.messages), earlier)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chat(more: &str) -> Result<Call, BadCall> {
        let body =
            format!(r#"{{"model": "m", "messages": [{{"role": "user", "content": "hi"}}]{more}}}"#);
        Call::read(Route::Chat, body.as_bytes())
    }

    #[test]
    fn nothing_lifts_the_limit_or_reaches_past_the_model() {
        for (more, param) in [
            (r#", "n_predict": 500"#, "n_predict"),
            (r#", "best_of": 9"#, "best_of"),
            (r#", "chat_template": "{{ 1 }}""#, "chat_template"),
            (r#", "chat_template_kwargs": {"chat_template": "x"}"#, "chat_template_kwargs"),
            (r#", "prompt": "more""#, "prompt"),
            (r#", "n": 0"#, "n"),
            (r#", "n": 18446744073709551615"#, "n"),
            (r#", "max_tokens": "5""#, "max_tokens"),
            (r#", "messages": []"#, "messages"),
            (
                r#", "messages": [{"role": "user", "content": [{"type": "image_url", "text": ""}]}]"#,
                "messages",
            ),
        ] {
            assert_eq!(chat(more).unwrap_err().param.as_deref(), Some(param), "{more}");
        }
    }

    #[test]
    fn a_call_is_sent_on_with_one_limit_and_its_schemas_as_written() {
        let call = chat(r#", "user": "me", "stop": null, "max_tokens": 2, "max_completion_tokens": 50, "tools": [{"z":1,"a":2}]"#).unwrap();
        assert_eq!([10, 80].map(|it| call.limit([it; 2], 100).unwrap()), [50, 20]);
        assert_eq!(call.limit([100; 2], 100).unwrap_err().code, "context_length_exceeded");
        assert_eq!(
            String::from_utf8(call.body("own", 20)).unwrap(),
            r#"{"max_tokens":20,"messages":[{"role": "user", "content": "hi"}],"model":"own","tools":[{"z":1,"a":2}]}"#
        );
        assert_eq!(chat(r#", "max_tokens": -1"#).unwrap().limit([0; 2], 1 << 20), Ok(8192));
        assert_eq!(chat("").unwrap().limit([25, 100], 4096), Ok(3996));
    }

    #[test]
    fn a_turn_names_the_one_before_it() {
        let next = r#", "messages": [{"content": "hi", "role": "user"}, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "so"}]"#;
        let (first, none) = chat("").unwrap().turns();
        assert_eq!((none, chat(next).unwrap().turns().1), (None, Some(first)));
    }
}
