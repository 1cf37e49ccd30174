//! YAML and JSON as a tree with line numbers, typed the way kubectl types it.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span};

const MAX_DEPTH: usize = 64;
/// A file's size with its aliases expanded, at [`NODE_BYTES`] for each value besides its text.
const MAX_EXPANDED_BYTES: usize = 16 << 20;
const NODE_BYTES: usize = 16;

/// A value. Under a key, its line is the key's.
#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    pub value: Rc<Value>,
    bytes: usize,
    depth: usize,
}

#[derive(Debug)]
pub enum Value {
    Null,
    Scalar(Scalar),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

#[derive(Debug)]
pub struct Scalar {
    pub text: String,
    pub meaning: Meaning,
    /// Its position in the file, and the line on which that begins.
    pub source: (Range<usize>, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    Text,
    Bool,
    Number(f64),
}

#[derive(Default)]
pub struct Stream {
    pub documents: Vec<Node>,
    /// Each comment without its `#`, by line.
    pub comments: Vec<(usize, String)>,
    /// Each repeated key, with its first and its later line.
    pub duplicates: Vec<(String, usize, usize)>,
    /// The line at which reading stopped, and why.
    pub syntax_error: Option<(usize, String)>,
}

impl Node {
    /// The value under a key. Null counts as absent, as it does for Kubernetes.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let (_, node) = self.entries().iter().find(|(name, _)| name == key)?;
        (!matches!(*node.value, Value::Null)).then_some(node)
    }

    /// The value at a path such as `metadata.name`.
    pub fn at(&self, path: &str) -> Option<&Node> {
        path.split('.').try_fold(self, Node::get)
    }

    pub fn scalar(&self) -> Option<&Scalar> {
        match &*self.value {
            Value::Scalar(scalar) => Some(scalar),
            _ => None,
        }
    }

    /// A scalar's text, or `""`.
    pub fn text(&self) -> &str {
        self.scalar().map_or("", |scalar| &scalar.text)
    }

    pub fn text_at(&self, path: &str) -> &str {
        self.at(path).map_or("", Node::text)
    }

    pub fn count_at(&self, path: &str) -> Option<u32> {
        self.text_at(path).parse().ok()
    }

    pub fn is_true(&self, path: &str) -> bool {
        ["y", "yes", "true", "on"].contains(&self.text_at(path).to_lowercase().as_str())
    }

    pub fn items(&self) -> &[Node] {
        match &*self.value {
            Value::List(items) => items,
            _ => &[],
        }
    }

    pub fn items_at(&self, path: &str) -> &[Node] {
        self.at(path).map_or(&[], Node::items)
    }

    pub fn entries(&self) -> &[(String, Node)] {
        match &*self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    /// The line of the deepest part of a path that exists.
    pub fn line_at(&self, path: &str) -> usize {
        path.split('.').try_fold(self, |node, key| node.get(key).ok_or(node)).unwrap_or_else(|node| node).line
    }

    pub fn scalars(&self) -> Vec<&Node> {
        let (mut found, mut pending) = (Vec::new(), vec![self]);
        while let Some(node) = pending.pop() {
            found.extend(node.scalar().map(|_| node));
            pending.extend(node.items().iter().chain(node.entries().iter().map(|(_, value)| value)).rev());
        }
        found
    }
}

/// A list or map whose end has not been read.
struct Open {
    line: usize,
    anchor: usize,
    is_map: bool,
    items: Vec<Node>,
}

/// Reads every document up to the first syntax error. The error completes a sentence about the file.
pub fn read(text: &str) -> Result<Stream, String> {
    let mut stream = Stream::default();
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let mut expanded = 0;
    let options = serde_saphyr::granit_parser::options! { max_buffered_comment_events: 100_000 };
    for next in Parser::new_from_str_with_options(text, options) {
        let (event, span) = match next {
            Ok(next) => next,
            Err(error) => {
                // The parser blames a tab in the indentation on the value before it.
                let line = error.marker().line();
                let tabbed =
                    text.lines().nth(line).is_some_and(|next| next.trim_start_matches(' ').starts_with('\t'));
                stream.syntax_error =
                    Some((line + usize::from(tabbed && error.info().ends_with("found a tab")), error.info()));
                // Such text is what the parser made of the first lines of the broken document.
                stream.documents.retain(|document| document.scalar().is_none());
                break;
            }
        };
        let line = span.start.line();
        let (node, anchor) = match event {
            Event::Comment { value, .. } => {
                stream.comments.push((line, value.into_owned()));
                continue;
            }
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let typed = matches!(style, ScalarStyle::Plain { .. })
                    && !tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let bytes = NODE_BYTES + value.len();
                expanded += bytes;
                let value = Rc::new(scalar(value.into_owned(), typed, &span));
                (Node { line, value, bytes, depth: 0 }, anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let target = anchors
                    .get(&anchor_id)
                    .ok_or(format!("has an alias inside its own anchor on line {line}"))?;
                expanded += target.bytes;
                (Node { line, ..target.clone() }, 0)
            }
            Event::SequenceStart { anchor_id: anchor, .. }
            | Event::MappingStart { anchor_id: anchor, .. } => {
                let is_map = matches!(event, Event::MappingStart { .. });
                open.push(Open { line, anchor, is_map, items: Vec::new() });
                if open.len() > MAX_DEPTH {
                    return Err(too_deep(line));
                }
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { line, anchor, is_map, items }) = open.pop() else { continue };
                let bytes = NODE_BYTES + items.iter().map(|item| item.bytes).sum::<usize>();
                let depth = 1 + items.iter().map(|item| item.depth).max().unwrap_or(0);
                let value = if is_map { map(&items, &mut stream.duplicates) } else { Value::List(items) };
                expanded += NODE_BYTES;
                (Node { line, value: Rc::new(value), bytes, depth }, anchor)
            }
            _ => continue,
        };
        if node.depth > MAX_DEPTH {
            return Err(too_deep(line));
        }
        if expanded > MAX_EXPANDED_BYTES {
            return Err(format!(
                "grows past {} MiB by line {line} when its aliases are expanded",
                MAX_EXPANDED_BYTES >> 20
            ));
        }
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        match open.last_mut() {
            Some(parent) => parent.items.push(node),
            None if matches!(*node.value, Value::Null) => {}
            None => stream.documents.push(node),
        }
    }
    Ok(stream)
}

fn too_deep(line: usize) -> String {
    format!("is nested more than {MAX_DEPTH} levels deep on line {line}")
}

/// kubectl reads YAML 1.1, in which `yes` and `off` are not text.
fn scalar(text: String, typed: bool, span: &Span) -> Value {
    let meaning = match text.as_str() {
        _ if !typed => Meaning::Text,
        "" | "~" | "null" | "Null" | "NULL" => return Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "n" | "N" | "no" | "No" | "NO" | "true" | "True" | "TRUE"
        | "false" | "False" | "FALSE" | "on" | "On" | "ON" | "off" | "Off" | "OFF" => Meaning::Bool,
        _ => number(&text).map_or(Meaning::Text, Meaning::Number),
    };
    let source = (span.byte_range().unwrap_or_default(), span.start.line());
    Value::Scalar(Scalar { text, meaning, source })
}

fn number(text: &str) -> Option<f64> {
    let digits =
        text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)).then(|| text.replace('_', ""))?;
    let in_base =
        |(prefix, base)| u32::from_str_radix(digits.strip_prefix(prefix)?, base).ok().map(f64::from);
    [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .find_map(in_base)
        .or(digits.parse().ok().filter(|n: &f64| n.is_finite()))
}

/// Pairs keys with values. The later of two equal keys wins, and `<<` adds only keys that are not there.
fn map(items: &[Node], duplicates: &mut Vec<(String, usize, usize)>) -> Value {
    let mut entries: Vec<(String, Node)> = Vec::new();
    let mut places: HashMap<&str, usize> = HashMap::new();
    let mut merged = Vec::new();
    for [key, value] in items.as_chunks().0 {
        let node = Node { line: key.line, ..value.clone() };
        if key.text() == "<<" {
            merged.extend(std::iter::once(value).chain(value.items()).flat_map(Node::entries));
        } else if let Some(&place) = places.get(key.text()) {
            duplicates.push((key.text().into(), entries[place].1.line, key.line));
            entries[place].1 = node;
        } else {
            places.insert(key.text(), entries.len());
            entries.push((key.text().into(), node));
        }
    }
    for (key, node) in merged {
        if places.insert(key, 0).is_none() {
            entries.push((key.clone(), node.clone()));
        }
    }
    Value::Map(entries)
}
