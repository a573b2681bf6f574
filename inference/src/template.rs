//! Renders a chat as a model's own template does, in the dialect of Jinja that transformers sets up.

use std::{collections::BTreeMap, io};

use anyhow::Context;
use minijinja::{Environment, Error, ErrorKind, Value, syntax::SyntaxConfig, value::Kwargs};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::call::Call;

/// A template is a stranger's program. Real ones take some hundred steps for a message.
const MAX_STEPS: u64 = 50_000_000;
const DEFAULT: &str = "default";
const WITH_TOOLS: &str = "tool_use";

type Object = BTreeMap<String, Value>;

pub(crate) struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// Reads a `tokenizer_config.json`, and the `chat_template.jinja` that newer models have instead.
    pub(crate) fn read(
        config: &serde_json::Value,
        file: Option<&str>,
    ) -> anyhow::Result<Option<Self>> {
        let stated = &config["chat_template"];
        let named = |name: &str| {
            stated.as_array()?.iter().find(|it| it["name"] == name)?["template"].as_str()
        };
        let Some(default) = file.or(stated.as_str()).or(named(DEFAULT)) else { return Ok(None) };
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(MAX_STEPS));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        // Any date has about as many tokens as today's.
        jinja.add_function("strftime_now", |format: &str| {
            let parts =
                [("%Y", "2027"), ("%m", "09"), ("%d", "28"), ("%b", "Sep"), ("%B", "September")];
            parts.iter().fold(format.to_owned(), |text, (code, part)| text.replace(code, part))
        });
        for (name, token) in
            config.as_object().into_iter().flatten().filter(|it| it.0.ends_with("_token"))
        {
            if let Some(text) = token.as_str().or(token["content"].as_str()) {
                jinja.add_global(name.clone(), text);
            }
        }
        for (name, text) in [(DEFAULT, default), (WITH_TOOLS, named(WITH_TOOLS).unwrap_or(default))]
        {
            // These tags mark what is trained on, and render as nothing.
            let text = ["%}", "-%}"].iter().fold(text.to_owned(), |text, end| {
                text.replace(&format!(" generation {end}"), &format!(" if true {end}"))
                    .replace(&format!(" endgeneration {end}"), &format!(" endif {end}"))
            });
            jinja.add_template_owned(name, text).context("its chat template cannot be read")?;
        }
        Ok(Some(Self(jinja)))
    }

    /// The prompt, or `None` if the template refuses this chat.
    pub(crate) fn render(&self, call: &Call) -> Option<String> {
        let message = |it: &crate::call::Message| {
            let mut fields: Object = serde_json::from_str(it.json.get()).ok()?;
            fields.retain(|_, value| !value.is_none());
            fields.insert("content".into(), it.text.as_str().into());
            if let Some(calls) = fields.get_mut("tool_calls") {
                *calls = calls.try_iter().ok()?.map(with_parsed_arguments).collect();
            }
            Some(Value::from(fields))
        };
        let mut context: Object =
            serde_json::from_str(call.field("chat_template_kwargs").unwrap_or("{}")).ok()?;
        context.insert(
            "messages".into(),
            call.messages.iter().map(message).collect::<Option<Vec<_>>>()?.into(),
        );
        context.insert("add_generation_prompt".into(), true.into());
        for name in ["tools", "reasoning_effort"] {
            context.extend(
                call.field(name).and_then(|it| Some((name.into(), serde_json::from_str(it).ok()?))),
            );
        }
        let name = if context.contains_key("tools") { WITH_TOOLS } else { DEFAULT };
        context.entry("tools".into()).or_insert(().into());
        self.0.get_template(name).ok()?.render(context).ok()
    }
}

/// The API has a tool call's arguments as text, and templates take them as an object.
fn with_parsed_arguments(call: Value) -> Value {
    let part = |of: &Value, name| of.get_attr(name).unwrap_or_default();
    let function = part(&call, "function");
    let written = part(&function, "arguments");
    let arguments =
        written.as_str().and_then(|it| serde_json::from_str(it).ok()).unwrap_or(written);
    let function =
        Object::from([("name".into(), part(&function, "name")), ("arguments".into(), arguments)]);
    let fields =
        [("id", part(&call, "id")), ("type", "function".into()), ("function", function.into())];
    Object::from(fields.map(|(name, value)| (name.into(), value))).into()
}

/// Python's `json.dumps`, which unlike Jinja's own filter escapes no HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<Value, Error> {
    fn write(value: &Value, style: impl Formatter) -> Result<Value, Error> {
        let mut json = Serializer::with_formatter(Vec::new(), style);
        value
            .serialize(&mut json)
            .map_err(|why| Error::new(ErrorKind::InvalidOperation, why.to_string()))?;
        Ok(String::from_utf8_lossy(&json.into_inner()).as_ref().into())
    }
    match options.get::<Option<u8>>("indent")? {
        Some(indent) => write(value, PrettyFormatter::with_indent(&b" ".repeat(indent.into()))),
        None if options.has("separators") => write(value, serde_json::ser::CompactFormatter),
        None => write(value, Spaced),
    }
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        if is_first { Ok(()) } else { to.write_all(b", ") }
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(to, is_first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Route;

    #[test]
    fn a_chat_with_tools_renders_as_in_transformers() {
        let template = "{{ bos_token }}{{ tools | tojson(ensure_ascii=False) }}\n{% for it in messages %}\n  {% generation %}\n\
            {{ it.content.strip() }}{{ it.tool_calls[0].function.arguments.city if it.tool_calls is defined }}|{% endgeneration %}{% endfor %}\
            {{ enable_thinking }} {{ strftime_now('%d %b %Y') }} is the generation date";
        let config = json!({ "bos_token": { "content": "<s>" }, "chat_template": [{ "name": "default", "template": template }] });
        let body = r#"{"model": "m", "tools": [{"z":"<ü>","a":[1,2]}], "chat_template_kwargs": {"enable_thinking": false}, "messages": [
            {"role": "user", "content": [{"type": "text", "text": " a"}, {"type": "text", "text": "b "}], "tool_calls": null},
            {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"city\": \"Oslo\"}"}}]}]}"#;
        let rendered = ChatTemplate::read(&config, None)
            .unwrap()
            .unwrap()
            .render(&Call::read(Route::Chat, body.as_bytes()).unwrap());
        assert_eq!(
            rendered.unwrap(),
            "<s>[{\"z\": \"<ü>\", \"a\": [1, 2]}]\na\nb|Oslo|False 28 Sep 2027 is the generation date"
        );
    }
}
