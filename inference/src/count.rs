//! Counts a call's tokens from its text alone. Buyer and seller both do, and so get the same figures.

use anyhow::{Context, anyhow};
use tokenizers::{EncodeOptions, Tokenizer};

use crate::{
    answer::Answer,
    call::{Call, Route, Text},
    template::ChatTemplate,
};

/// With no template, these stand for what one adds to each message, and to the whole chat.
const MESSAGE_TOKENS: u64 = 6;
const CHAT_TOKENS: u64 = 32;
/// A server takes the markup out of a tool call and of reasoning, and these stand for it.
const TOOL_CALL_TOKENS: u64 = 24;
const REASONING_TOKENS: u64 = 8;

/// The tokens of a call's prompts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Input {
    /// Of all of them.
    pub tokens: u64,
    /// The fewest and the most that the longest can well have. They differ if tokens are only estimated.
    pub longest: [u64; 2],
}

/// A model's tokenizer and chat template. The default has neither, and estimates from characters.
#[derive(Default)]
pub struct Counter {
    tokenizer: Option<Tokenizer>,
    template: Option<ChatTemplate>,
}

impl Counter {
    /// The files that it reads. Only the first is needed.
    pub const FILES: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];

    /// Reads the text of [`Self::FILES`].
    pub fn read([tokenizer, config, template]: [Option<&str>; 3]) -> anyhow::Result<Self> {
        let tokenizer = tokenizers::from_str(tokenizer.context("it has no tokenizer.json")?);
        let tokenizer =
            tokenizer.map_err(|why| anyhow!("its tokenizer.json cannot be read: {why}"))?;
        let config = serde_json::from_str(config.unwrap_or("{}"))
            .context("its tokenizer_config.json cannot be read")?;
        Ok(Self { tokenizer: Some(tokenizer), template: ChatTemplate::read(&config, template)? })
    }

    /// Whether it has a tokenizer.
    pub fn is_exact(&self) -> bool {
        self.tokenizer.is_some()
    }

    fn text(&self, text: &str, adds_special_tokens: bool) -> u64 {
        let options = EncodeOptions::default().with_add_special_tokens(adds_special_tokens);
        let options = options.without_padding().without_truncation();
        let encoded = self.tokenizer.as_ref().and_then(|it| it.encode(text, &options).wait().ok());
        let exact = encoded.and_then(|it| Some(it.first()?.len() as u64));
        exact.unwrap_or_else(|| estimate(text) + 2 * u64::from(adds_special_tokens))
    }

    /// Counts a call's prompts.
    pub fn input(&self, call: &Call) -> Input {
        let each = match call.route {
            Route::Chat => vec![self.chat(call)],
            _ => Vec::from_iter(call.prompts.iter().map(|prompt| match prompt {
                Text::Plain(text) => self.text(text, true),
                Text::Ids(ids) => ids.len() as u64,
            })),
        };
        let longest = each.iter().copied().max().unwrap_or(0);
        Input {
            tokens: each.iter().sum(),
            longest: if self.is_exact() { [longest; 2] } else { [longest / 2, longest * 2] },
        }
    }

    fn chat(&self, call: &Call) -> u64 {
        if let Some(prompt) = self.template.as_ref().and_then(|it| it.render(call)) {
            return self.text(&prompt, false);
        }
        let message = |it: &crate::call::Message| {
            self.text(&it.text, false) + self.text(&it.rest, false) + MESSAGE_TOKENS
        };
        let tools = call.field("tools").map_or(0, |it| self.text(it, false));
        call.messages.iter().map(message).sum::<u64>() + tools + CHAT_TOKENS
    }

    /// Counts the text that has come of an answer.
    pub(crate) fn shown(&self, answer: &Answer) -> u64 {
        let texts =
            answer.outputs.values().flat_map(|it| [&it.content, &it.reasoning, &it.tool_text]);
        texts.map(|text| self.text(text, false)).sum()
    }

    /// Counts what has come of an answer, with the most tokens that a server leaves out of its text.
    pub fn output(&self, call: &Call, answer: &Answer) -> u64 {
        self.shown(answer) + self.hidden(call, answer)
    }

    pub(crate) fn hidden(&self, call: &Call, answer: &Answer) -> u64 {
        let stops =
            call.field("stop").and_then(|it| serde_json::from_str::<serde_json::Value>(it).ok());
        let stops = stops
            .iter()
            .flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
        let ending = stops.filter_map(|it| Some(self.text(it.as_str()?, false))).fold(1, u64::max);
        let choice = |it: &crate::answer::Output| {
            it.tool_calls * TOOL_CALL_TOKENS
                + u64::from(!it.reasoning.is_empty()) * REASONING_TOKENS
                + u64::from(it.has_stopped) * ending
        };
        answer.outputs.values().map(choice).sum()
    }
}

/// A token for three letters or spaces, for two bytes of other scripts, and for each digit or sign.
fn estimate(text: &str) -> u64 {
    let sixths = |byte: u8| match byte {
        b' ' | b'A'..=b'Z' | b'a'..=b'z' => 2,
        0x80.. => 3,
        _ => 6,
    };
    text.bytes().map(sixths).sum::<u64>().div_ceil(6)
}
