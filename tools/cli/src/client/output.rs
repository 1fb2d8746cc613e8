//! Prints what the server sent.

use std::io::{self, Write};

pub fn line(text: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn json(text: &str) -> anyhow::Result<()> {
    line(indent(text))
}

/// An entity or a record, after a line that names it unless only JSON is wanted.
pub fn fetched(noun: &str, name: &str, body: &str, only_json: bool) -> anyhow::Result<()> {
    if !only_json {
        line(format_args!("ok: got {noun} {name}"))?;
    }
    json(body)
}

/// A report, as JSON or as lines of text.
pub fn either(
    as_json: bool,
    report: &impl serde::Serialize,
    text: impl FnOnce() -> Vec<String>,
) -> anyhow::Result<()> {
    if as_json {
        return json(&serde_json::to_string(report)?);
    }
    text().iter().try_for_each(|text| line(printable(text)))
}

/// Lays JSON out without parsing it, which would round long numbers.
fn indent(json: &str) -> String {
    let mut out = String::with_capacity(json.len() * 2);
    let (mut depth, mut in_string, mut escaped, mut just_opened) = (0_usize, false, false, false);
    let new_line = |out: &mut String, depth| out.extend(["\n", &"    ".repeat(depth)]);
    for character in json.chars() {
        if in_string {
            in_string = escaped || character != '"';
            escaped = !escaped && character == '\\';
            out.push(character);
            continue;
        }
        if character.is_whitespace() {
            continue;
        }
        let closes = matches!(character, '}' | ']');
        depth = depth.saturating_sub(closes.into());
        if closes != just_opened {
            new_line(&mut out, depth);
        }
        out.push(character);
        just_opened = matches!(character, '{' | '[');
        depth += usize::from(just_opened);
        match character {
            '"' => in_string = true,
            ':' => out.push(' '),
            ',' => new_line(&mut out, depth),
            _ => {}
        }
    }
    out
}

/// A function's output must not be able to drive the reader's terminal.
pub fn printable(text: &str) -> String {
    let escape = |character: char| match character {
        '\t' => character.to_string(),
        _ if character.is_control() => character.escape_default().to_string(),
        _ => character.to_string(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indenting_changes_only_white_space_outside_strings() {
        let expected =
            "{\n    \"a\\\"{, \": [],\n    \"b\": [\n        1.000000000000000000001\n    ]\n}";
        assert_eq!(indent(r#"{"a\"{, ":[ ],"b":[1.000000000000000000001]}"#), expected);
    }

    #[test]
    fn fuzzed_json_keeps_its_value_when_indented() {
        let value = |text: &str| serde_json::from_str::<serde_json::Value>(text).ok();
        manx_mutate::text(&[r#"{"a\\\"{, ": [ ], "b": [1, {"c": null}]}"#], |text| {
            let (before, after) = (value(text), value(&indent(text)));
            assert!(before.is_none() || before == after);
            before.is_some()
        });
    }
}
