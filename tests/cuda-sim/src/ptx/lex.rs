//! PTX text as a list of tokens.

use super::{Fault, Result};
use crate::codes::INVALID_PTX;

pub struct Tokens<'a> {
    /// Each with its line, last first.
    rest: Vec<(&'a str, u32)>,
    /// The line of the token last taken.
    pub line: u32,
}

fn in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_$%.".contains(c)
}

impl<'a> Tokens<'a> {
    pub fn new(mut text: &'a str) -> Self {
        let (mut tokens, mut line) = (Vec::new(), 1);
        while let Some(first) = text.chars().next() {
            let through =
                |end: &str| text[1..].find(end).map_or(text.len(), |at| 1 + at + end.len());
            let (len, kept) =
                if ["//", ".loc\t", ".loc ", ".file"].iter().any(|start| text.starts_with(start)) {
                    (through("\n"), false)
                } else if text.starts_with("/*") {
                    (through("*/"), false)
                } else if first == '"' {
                    (through("\""), true)
                } else if in_word(first) {
                    (text.find(|c| !in_word(c)).unwrap_or(text.len()), true)
                } else {
                    (first.len_utf8(), !first.is_whitespace())
                };
            let token;
            (token, text) = text.split_at(len);
            if kept {
                tokens.push((token, line));
            }
            line += token.matches('\n').count() as u32;
        }
        tokens.reverse();
        Self { rest: tokens, line: 1 }
    }

    pub fn error(&self, message: impl std::fmt::Display) -> Fault {
        Fault::new(INVALID_PTX, format!("line {}: {message}", self.line))
    }

    /// The next token, or "" at the end.
    pub fn peek(&self) -> &'a str {
        self.rest.last().map_or("", |token| token.0)
    }

    pub fn take(&mut self) -> Result<&'a str> {
        let token;
        (token, self.line) = self.rest.pop().ok_or_else(|| self.error("unexpected end"))?;
        Ok(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.take().is_ok()
    }

    pub fn expect(&mut self, token: &str) -> Result {
        match self.take()? {
            found if found == token => Ok(()),
            found => Err(self.error(format_args!("expected `{token}`, found `{found}`"))),
        }
    }

    pub fn skip_statement(&mut self) -> Result {
        while self.take()? != ";" {}
        Ok(())
    }

    pub fn at_number(&self) -> bool {
        self.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit())
    }

    /// An integer in two's complement, or the bits of a float.
    pub fn number(&mut self) -> Result<u64> {
        let negative = self.eat("-");
        let token = self.take()?;
        let (digits, radix) = match token.trim_end_matches('U').as_bytes() {
            [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', digits @ ..] => (digits, 16),
            [b'0', b'b' | b'B', digits @ ..] => (digits, 2),
            digits @ [b'0', ..] => (digits, 8),
            digits => (digits, 10),
        };
        let value = u64::from_str_radix(&String::from_utf8_lossy(digits), radix)
            .map_err(|_| self.error(format_args!("`{token}` is not a number")))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }
}
