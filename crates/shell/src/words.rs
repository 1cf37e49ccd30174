//! From the grammar's nodes to the parts of a word.

use tree_sitter::Node;

use crate::syntax::{Arithmetic, Part, Word};

pub fn children(node: Node) -> Vec<Node> {
    node.children(&mut node.walk()).collect()
}

pub fn word(node: Node, text: &str) -> Word {
    let mut word = Word { span: node.byte_range(), parts: Vec::new() };
    push_parts(node, text, false, &mut word.parts);
    word
}

fn push_parts(node: Node, text: &str, quoted: bool, parts: &mut Vec<(Part, bool)>) {
    let source = &text[node.byte_range()];
    match node.kind() {
        "command_name" | "concatenation" => {
            children(node).into_iter().for_each(|child| push_parts(child, text, quoted, parts));
        }
        "raw_string" => parts.push((Part::Text(source[1..source.len() - 1].into()), true)),
        // The parser was given this arithmetic in quotes.
        "string" if source.starts_with("$((") => {
            let inner = node.named_child(0).and_then(|expansion| expansion.named_child(0));
            let expression = inner.map_or(Arithmetic::Other, |inner| arithmetic(inner, text));
            parts.push((Part::Arithmetic(expression, node.byte_range()), quoted));
        }
        "string" => {
            // Blanks and line ends in a string belong to no node, or to the front of an expansion.
            let (mut from, before) = (node.start_byte() + 1, parts.len());
            for child in children(node)
                .into_iter()
                .filter(|child| child.is_named() && child.kind() != "string_content")
            {
                let start = start_of(child, text).max(from);
                if start > from {
                    parts.push((Part::Text(unescape(&text[from..start], true)), true));
                }
                push_parts(child, text, true, parts);
                from = child.end_byte();
            }
            let rest = text.get(from..node.end_byte() - 1).unwrap_or_default();
            if !rest.is_empty() || parts.len() == before {
                parts.push((Part::Text(unescape(rest, true)), true));
            }
        }
        // The grammar takes `$1_a` for one name.
        "simple_expansion"
            if source
                .trim_start()
                .get(1..)
                .is_some_and(|name| name.starts_with(|c: char| c.is_ascii_digit())) =>
        {
            let span = start_of(node, text)..start_of(node, text) + 2;
            let (name, rest) = (text[span.start + 1..span.end].into(), &text[span.end..node.end_byte()]);
            parts.push((Part::Variable { name, default: None, or_empty: false, span }, quoted));
            parts.extend((!rest.is_empty()).then(|| (Part::Text(rest.into()), quoted)));
        }
        "simple_expansion" | "expansion" => parts.push((variable(node, text), quoted)),
        "arithmetic_expansion" => {
            let expression = node.named_child(0).map_or(Arithmetic::Other, |inner| arithmetic(inner, text));
            parts.push((Part::Arithmetic(expression, start_of(node, text)..node.end_byte()), quoted));
        }
        "command_substitution"
            if matches!(
                source.trim().trim_matches(['$', '(', ')', '`']),
                "which python" | "which python3"
            ) =>
        {
            parts.push((Part::Text("python3".into()), quoted));
        }
        // Patterns and `~` are for the shell to expand.
        "word"
            if !quoted
                && (source.starts_with('~')
                    || source.contains("=~")
                    || source.contains(":~")
                    || source.contains(['*', '?', '['])
                    || is_brace_list(node, text)) =>
        {
            parts.push((Part::Opaque(node.byte_range()), false));
        }
        _ if node.child_count() == 0 && node.kind() != "ansi_c_string" => {
            parts.push((Part::Text(unescape(source, false)), quoted));
        }
        _ => parts.push((Part::Opaque(start_of(node, text)..node.end_byte()), quoted)),
    }
}

/// Whether a node opens `{a,b}`.
fn is_brace_list(node: Node, text: &str) -> bool {
    let after = text[node.start_byte()..].strip_prefix('{');
    after
        .and_then(|after| after.split(['}', '{', ' ', '\n']).next())
        .is_some_and(|list| list.contains(',') || list.contains(".."))
}

fn start_of(node: Node, text: &str) -> usize {
    let source = &text[node.byte_range()];
    node.start_byte() + source.find(|c: char| !c.is_whitespace() && c != '\\').unwrap_or(0)
}

fn variable(node: Node, text: &str) -> Part {
    let span = start_of(node, text)..node.end_byte();
    let inside = children(node);
    let source = |node: &Node| &text[node.byte_range()];
    match inside.as_slice() {
        [_, name] | [_, name, _] if name.kind() == "variable_name" => {
            Part::Variable { name: source(name).into(), default: None, or_empty: false, span }
        }
        [_, name, operator, default, _]
            if name.kind() == "variable_name" && matches!(operator.kind(), ":-" | "-") =>
        {
            let (default, or_empty) = (Some(word(*default, text)), operator.kind() == ":-");
            Part::Variable { name: source(name).into(), default, or_empty, span }
        }
        [_, subscript, _] => match source(subscript).strip_suffix("[@]") {
            Some(name) => Part::Elements(name.into(), span),
            None => Part::Opaque(span),
        },
        _ => Part::Opaque(span),
    }
}

fn arithmetic(node: Node, text: &str) -> Arithmetic {
    match (node.kind(), children(node).as_slice()) {
        ("number" | "variable_name", []) => Arithmetic::Operand(text[node.byte_range()].into()),
        ("simple_expansion", [_, inner]) | ("expansion" | "parenthesized_expression", [_, inner, _]) => {
            arithmetic(*inner, text)
        }
        ("binary_expression", [left, operator, right]) => match operator.kind().parse() {
            Ok(operator) => {
                Arithmetic::Binary(operator, Box::new([arithmetic(*left, text), arithmetic(*right, text)]))
            }
            Err(_) => Arithmetic::Other,
        },
        _ => Arithmetic::Other,
    }
}

fn unescape(source: &str, double_quoted: bool) -> String {
    let mut text = String::with_capacity(source.len());
    let mut rest = source.chars();
    while let Some(next) = rest.next() {
        match if next == '\\' { rest.next() } else { None } {
            None => text.push(next),
            Some('\n') => {}
            Some(escaped) if !double_quoted || "$`\"\\".contains(escaped) => text.push(escaped),
            Some(other) => text.extend(['\\', other]),
        }
    }
    text
}
