//! Reads a paid call's answer as it passes, and writes it out again with the usage that is billed.

use std::collections::BTreeMap;

use gpumart_protocol::{TokenPrices, Usage};
use serde::Deserialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use crate::call::{Call, Route};

const MAX_EVENT_BYTES: usize = 4 << 20;
const MAX_TEXT_BYTES: usize = 32 << 20;
/// What is passed on of an answer. A server's other fields may show its files and its settings.
const PASSED_ON: [&str; 5] = ["choices", "created", "data", "id", "object"];

type Object<'a> = BTreeMap<&'a str, &'a RawValue>;

/// What one choice has said so far.
#[derive(Debug, Default)]
pub(crate) struct Output {
    pub(crate) content: String,
    pub(crate) reasoning: String,
    /// The names and the arguments of its tool calls.
    pub(crate) tool_text: String,
    pub(crate) tool_calls: u64,
    /// Whether the model ended it, and not its limit.
    pub(crate) has_stopped: bool,
    has_finished: bool,
}

#[derive(Deserialize)]
struct Choice {
    #[serde(default)]
    index: u64,
    text: Option<String>,
    #[serde(alias = "delta")]
    message: Option<Said>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Said {
    content: Option<String>,
    refusal: Option<String>,
    /// Servers use either name, and some both.
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
}

#[derive(Deserialize)]
struct ToolCall {
    function: Option<Function>,
}

#[derive(Deserialize)]
struct Function {
    name: Option<String>,
    arguments: Option<String>,
}

#[derive(Deserialize)]
struct Stated {
    prompt_tokens: u64,
    completion_tokens: Option<u64>,
    prompt_tokens_details: Option<Details>,
    completion_tokens_details: Option<Details>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
    reasoning_tokens: Option<u64>,
}

/// An answer, or as much of a stream as has come.
#[derive(Debug)]
pub struct Answer {
    model: Box<RawValue>,
    choices: u64,
    is_chat: bool,
    /// The start of a line whose end has not arrived.
    line: Vec<u8>,
    /// The fields that every event repeats.
    head: BTreeMap<String, Box<RawValue>>,
    text_bytes: usize,
    pub(crate) outputs: BTreeMap<u64, Output>,
    /// How many events have added to its text. Each took a token at least.
    pub(crate) pieces: u64,
    /// The last usage that its sender has stated.
    pub stated: Option<Usage>,
    /// How much of that output is said to be reasoning.
    pub(crate) stated_reasoning: u64,
    /// Whether it holds anything of use: some output, or a finished choice.
    pub has_begun: bool,
    /// Whether it is whole.
    pub is_done: bool,
    /// Whether its sender has reported an error, or sent what no server sends.
    pub has_failed: bool,
}

impl Answer {
    /// The answer to a call, of which nothing has come.
    pub fn to(call: &Call) -> Self {
        let (line, head, text_bytes, outputs, stated, has_begun, is_done, has_failed) =
            Default::default();
        let model = to_raw_value(&call.model).expect("text has a JSON form");
        Self {
            model,
            choices: call.choices,
            is_chat: call.route == Route::Chat,
            line,
            head,
            text_bytes,
            outputs,
            pieces: 0,
            stated,
            stated_reasoning: 0,
            has_begun,
            is_done,
            has_failed,
        }
    }

    /// Reads one event, or a whole answer. Returns the fields to pass on, if they say anything.
    fn read<'a>(&mut self, json: &'a [u8]) -> Option<Object<'a>> {
        let read = || {
            let fields: Object<'a> = serde_json::from_slice(json).ok()?;
            let choices: Option<Vec<Choice>> =
                serde_json::from_str(fields.get("choices").map_or("null", |it| it.get())).ok()?;
            fields
                .get("error")
                .is_none_or(|it| it.get() == "null")
                .then(|| (fields, choices.unwrap_or_default()))
        };
        let Some((mut fields, choices)) =
            read().filter(|it| it.1.iter().all(|it| it.index < self.choices))
        else {
            self.has_failed = true;
            return None;
        };
        if let Some(stated) =
            fields.get("usage").and_then(|it| serde_json::from_str::<Stated>(it.get()).ok())
        {
            let cached = stated.prompt_tokens_details.and_then(|it| it.cached_tokens).unwrap_or(0);
            self.stated_reasoning =
                stated.completion_tokens_details.and_then(|it| it.reasoning_tokens).unwrap_or(0);
            self.stated = Some(Usage {
                input: stated.prompt_tokens,
                cached,
                output: stated.completion_tokens.unwrap_or(0),
            });
        }
        fields.retain(|name, _| PASSED_ON.contains(name));
        let has_data = self.choices == 0
            && fields.get("data").is_some_and(|it| it.get().contains("embedding"));
        let says_anything = has_data || !choices.is_empty();
        self.has_begun |= has_data;
        let before = self.text_bytes;
        choices.into_iter().for_each(|it| self.add(it));
        self.pieces += u64::from(self.text_bytes > before);
        self.has_failed |= self.text_bytes > MAX_TEXT_BYTES;
        says_anything.then_some(fields)
    }

    fn add(&mut self, Choice { index, text, message, finish_reason }: Choice) {
        // No client shows the other route's field, so it would be a place for padding.
        let (text, message) = if self.is_chat { (None, message) } else { (text, None) };
        let (said, output) = (message.unwrap_or_default(), self.outputs.entry(index).or_default());
        let mut add = |to: &mut String, text: Option<String>| {
            self.text_bytes += text.as_ref().map_or(0, String::len);
            to.extend(text);
        };
        [text, said.content, said.refusal].into_iter().for_each(|it| add(&mut output.content, it));
        add(&mut output.reasoning, said.reasoning_content.or(said.reasoning));
        for Function { name, arguments } in
            said.tool_calls.into_iter().flatten().filter_map(|it| it.function)
        {
            output.tool_calls += u64::from(name.as_ref().is_some_and(|it| !it.is_empty()));
            [name, arguments].into_iter().for_each(|it| add(&mut output.tool_text, it));
        }
        output.has_finished |= finish_reason.is_some();
        output.has_stopped |= finish_reason.as_ref().is_some_and(|it| it != "length");
        self.has_begun |= self.text_bytes > 0 || finish_reason.is_some();
    }

    fn write<'a>(&'a self, mut fields: Object<'a>, to: &mut Vec<u8>) {
        fields.insert("model", &self.model);
        serde_json::to_writer(to, &fields).expect("it has a JSON form");
    }

    /// Reads an answer that is not streamed. Returns it with the usage that `bill` gives, unless it is no answer.
    pub fn read_whole(&mut self, json: &[u8], bill: impl FnOnce(&Self) -> Bill) -> Option<Vec<u8>> {
        let mut fields = self.read(json).filter(|_| self.has_begun && !self.has_failed)?;
        self.is_done = true;
        let (usage, mut body) = (to_raw_value(&bill(self).json()).ok()?, Vec::new());
        fields.insert("usage", &usage);
        self.write(fields, &mut body);
        Some(body)
    }

    /// Reads the next bytes of an event stream, and returns the events to pass on. Usage, errors
    /// and the stream's end are not among them.
    pub fn read_stream(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut passed = Vec::new();
        for piece in bytes.split_inclusive(|it| *it == b'\n') {
            self.has_failed |= self.line.len() + piece.len() > MAX_EVENT_BYTES;
            if self.has_failed || self.is_done {
                break;
            }
            self.line.extend_from_slice(piece);
            if !piece.ends_with(b"\n") {
                continue;
            }
            let line = std::mem::take(&mut self.line);
            self.has_failed |= line.starts_with(b"error:");
            let Some(data) =
                line.strip_prefix(b"data:").map(<[u8]>::trim_ascii).filter(|it| !it.is_empty())
            else {
                continue;
            };
            if data == b"[DONE]" {
                self.is_done = true;
            } else if let Some(fields) = self.read(data) {
                if self.head.is_empty() {
                    self.head = fields
                        .iter()
                        .map(|(name, value)| ((*name).into(), (*value).to_owned()))
                        .collect();
                }
                self.write_event(fields, &mut passed);
            }
        }
        passed
    }

    /// Notes that a stream's connection has ended. Some servers send no `[DONE]`.
    pub fn end_stream(&mut self) {
        let finished = self.outputs.values().filter(|it| it.has_finished).count() as u64;
        self.is_done |= !self.has_failed && finished == self.choices;
        self.has_failed |= !self.is_done;
    }

    fn write_event<'a>(&'a self, fields: Object<'a>, to: &mut Vec<u8>) {
        to.extend_from_slice(b"data: ");
        self.write(fields, to);
        to.extend_from_slice(b"\n\n");
    }

    /// The events that end a stream: its usage, and then `[DONE]` or an `error`.
    pub fn last_events(&self, call: &Call, bill: Bill, error: Option<Value>) -> Vec<u8> {
        // A client that has not asked for usage takes the first choice of every event.
        let choices = match call.route {
            _ if call.includes_usage => json!([]),
            Route::Chat => json!([{ "index": 0, "delta": {}, "finish_reason": null }]),
            _ => json!([{ "index": 0, "text": "", "finish_reason": null }]),
        };
        let [choices, usage] =
            [choices, bill.json()].map(|it| to_raw_value(&it).expect("it is JSON"));
        let head = self.head.iter().map(|(name, value)| (name.as_str(), &**value));
        let mut events = Vec::new();
        self.write_event(
            head.chain([("choices", &*choices), ("usage", &*usage)]).collect(),
            &mut events,
        );
        events.extend(
            format!("data: {}\n\n", error.map_or("[DONE]".into(), |it| it.to_string())).bytes(),
        );
        events
    }
}

/// What a call is billed for.
#[derive(Debug, Clone, Copy)]
pub struct Bill {
    /// Its tokens.
    pub usage: Usage,
    /// Their prices.
    pub prices: TokenPrices,
}

impl Bill {
    /// OpenAI's `usage`, with the `cost` in USDC as a number, as OpenRouter gives it.
    fn json(&self) -> Value {
        let Usage { input, cached, output } = self.usage;
        json!({
            "prompt_tokens": input,
            "completion_tokens": output,
            "total_tokens": self.usage.tokens(),
            "prompt_tokens_details": { "cached_tokens": cached },
            "cost": self.prices.picos(self.usage) as f64 / 1e12,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As llama.cpp sends it, less some fields.
    const STREAM: &str = concat!(
        r#"data: {"choices":[{"finish_reason":null,"index":0,"delta":{"role":"assistant","content":null}}],"id":"c","model":"/home/me/x.gguf"}"#,
        "\n\n: ping\n\n",
        r#"data: {"choices":[{"index":0,"delta":{"content":"Grüß"}}],"id":"c","timings":{"cache_n":0}}"#,
        "\r\n\r\n",
        r#"data: {"choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"name":"f","arguments":"{"}}]}}],"id":"c"}"#,
        "\n\n",
        r#"data: {"choices":[{"finish_reason":"tool_calls","index":0,"delta":{"tool_calls":[{"function":{"arguments":"}"}}]}}],"id":"c"}"#,
        "\n\n",
        r#"data: {"choices":[],"id":"c","usage":{"completion_tokens":9,"prompt_tokens":10,"prompt_tokens_details":{"cached_tokens":4}}}"#,
        "\n\n",
        "data: [DONE]\n\n",
    );

    fn call() -> Call {
        Call::read(
            Route::Chat,
            br#"{"model": "m", "stream": true, "messages": [{"role": "user"}]}"#,
        )
        .unwrap()
    }

    #[test]
    fn a_stream_reads_the_same_however_it_is_split() {
        let mut passed = Vec::new();
        for size in [1, 7, STREAM.len()] {
            let mut answer = Answer::to(&call());
            passed.push(Vec::from_iter(
                STREAM.as_bytes().chunks(size).flat_map(|it| answer.read_stream(it)),
            ));
            let output = &answer.outputs[&0];
            assert_eq!(
                (&*output.content, &*output.tool_text, output.tool_calls),
                ("Grüß", "f{}", 1)
            );
            assert_eq!(answer.stated, Some(Usage { input: 10, cached: 4, output: 9 }));
            assert!(answer.is_done && output.has_stopped && !answer.has_failed);
        }
        passed.dedup();
        let [passed] =
            &Vec::from_iter(passed.into_iter().map(|it| String::from_utf8(it).unwrap()))[..]
        else {
            panic!()
        };
        assert_eq!(passed.matches(r#""model":"m""#).count(), 4);
        assert!(
            !["home", "timings", "usage", "DONE"].iter().any(|it| passed.contains(it)),
            "{passed}"
        );
    }

    #[test]
    fn an_error_or_an_unasked_choice_ends_a_stream() {
        for event in [
            r#"{"error": {"message": "no"}}"#,
            r#"{"choices": [{"index": 1, "text": "x"}]}"#,
            "<html>",
        ] {
            let mut answer = Answer::to(&call());
            assert_eq!(answer.read_stream(format!("data: {event}\n\n{STREAM}").as_bytes()), b"");
            assert!(answer.has_failed && !answer.has_begun);
        }
    }
}
