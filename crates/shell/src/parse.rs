//! From tree-sitter's Bash grammar to [`Script`].

use std::ops::ControlFlow;

use tree_sitter::{Node, ParseOptions, Parser, Tree};

use crate::syntax::{Assignment, Command, HereDocument, Join, Kind, Script, Statement, Use};
use crate::words::{children, word};

/// The longest script. Linux passes no longer argument to a shell.
pub const MAX_BYTES: usize = 128 * 1024;
/// The deepest nesting of syntax. A chain of `&&` or `|` counts as one level.
pub const MAX_DEPTH: usize = 100;

/// How often a script is parsed again with the line ends that the grammar missed.
const MAX_REPAIRS: usize = 3;
/// Keeps the search for closing brackets from taking quadratic time.
const MAX_ARITHMETIC_BYTES: usize = 1024;
const ASSIGNING: &str = "= := += -= *= /= %= ++ --";

#[derive(Debug, PartialEq, Eq)]
pub enum ParseError {
    /// It is longer than [`MAX_BYTES`] or deeper than [`MAX_DEPTH`].
    TooLarge,
    /// The grammar does not accept it, from about this offset.
    Syntax(usize),
}

impl Script {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        if text.len() > MAX_BYTES {
            return Err(ParseError::TooLarge);
        }
        // The grammar wants a line end after a here-document.
        let input = format!("{text}\n");
        let mut simplified = simplified(&input);
        let mut tree = tree_of(&simplified)?;
        for _ in 0..MAX_REPAIRS {
            let missed = missed_line_ends(tree.root_node(), &simplified);
            if missed.is_empty() {
                break;
            }
            missed.into_iter().for_each(|offset| simplified[offset] = b';');
            tree = tree_of(&simplified)?;
        }
        let root = tree.root_node();
        if root.has_error() {
            return Err(ParseError::Syntax(first_error(root).min(text.len())));
        }
        let mut script = Self::default();
        let substitutions = scan(root, &input, &mut script)?;
        script.statements = block(children(root), &input);
        script.substitutions =
            substitutions.into_iter().flat_map(|node| block(children(node), &input)).collect();
        script.text = input;
        Ok(script)
    }
}

fn tree_of(text: &[u8]) -> Result<Tree, ParseError> {
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).expect("the grammar suits this tree-sitter");
    // Recovering from errors can take quadratic time, so the parser's work is counted.
    let (mut rounds, mut reached) = (0, 0);
    let mut progress = |state: &tree_sitter::ParseState| {
        rounds += 1;
        reached = state.current_byte_offset();
        if rounds > 100 + text.len() / 8 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let tree = parser.parse_with_options(
        &mut |offset, _| text.get(offset..).unwrap_or_default(),
        None,
        Some(ParseOptions::new().progress_callback(&mut progress)),
    );
    tree.ok_or(ParseError::Syntax(reached.min(text.len() - 1)))
}

/// Where the grammar has joined a line to the next, as it does after `A=1 B=2`. Each offset is that of a blank.
fn missed_line_ends(root: Node, text: &[u8]) -> Vec<usize> {
    let (mut missed, mut pending) = (Vec::new(), vec![root]);
    while let Some(node) = pending.pop() {
        let mut inside = children(node);
        inside.retain(|child| child.kind() != "comment");
        for pair in inside.windows(2).filter(|_| node.kind() == "command") {
            let gap = text.get(pair[0].end_byte()..pair[1].start_byte()).unwrap_or_default();
            let ends_line = |at: usize| gap[at] == b'\n' && !gap[..at].ends_with(b"\\");
            missed.extend((0..gap.len()).any(ends_line).then(|| pair[0].end_byte()));
        }
        pending.extend(inside);
    }
    missed
}

/// Blanks out what the grammar misreads and what changes no command: `time` before a compound command, a comment
/// in backquotes, and the `10#` of a decimal number.
fn simplified(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    let starts_word = |at: usize| at == 0 || text[..at].ends_with([' ', '\t', '\n', ';']);
    for (at, word) in text.match_indices("time ").filter(|(at, _)| starts_word(*at)) {
        let (before, after) = (text[..at].trim_end_matches([' ', '\t']), &text[at + word.len()..]);
        if (before.is_empty() || before.ends_with(['\n', ';', '&']))
            && ["(", "{ ", "{\n", "for ", "while "].iter().any(|compound| after.starts_with(compound))
        {
            bytes[at..at + word.len()].fill(b' ');
        }
    }
    for (at, _) in text.match_indices("`#").filter(|(at, _)| starts_word(*at)) {
        if let Some(length) =
            text[at + 1..].find(['`', '\n']).filter(|length| text[at + 1 + length..].starts_with('`'))
        {
            bytes[at..at + length + 2].fill(b' ');
        }
    }
    for (at, _) in text
        .match_indices("10#$")
        .filter(|(at, _)| text[..*at].trim_end_matches([' ', '+', '-']).ends_with('('))
    {
        bytes[at..at + "10#".len()].fill(b' ');
    }
    quote_arithmetic_defaults(text, &mut bytes);
    bytes
}

/// The grammar takes the default of `${N:-$((A * B))}` for a command. It reads `"$[A * B]"` rightly, which is as long.
fn quote_arithmetic_defaults(text: &str, bytes: &mut [u8]) {
    for (at, _) in text.match_indices("$((") {
        let before = text[..at].trim_end_matches([':', '-', '=']);
        let opening = before.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        if before.len() == at || !opening.ends_with("${") || opening.ends_with("\\${") {
            continue;
        }
        let mut depth = 0;
        let closing = text[at + 1..].bytes().take(MAX_ARITHMETIC_BYTES).position(|byte| {
            depth += i32::from(byte == b'(') - i32::from(byte == b')');
            depth == 0
        });
        if let Some(end) = closing.map(|length| at + length + 2).filter(|end| text[..*end].ends_with("))")) {
            bytes[at..at + 3].copy_from_slice(b"\"$[");
            bytes[end - 2..end].copy_from_slice(b"]\"");
        }
    }
}

fn first_error(mut node: Node) -> usize {
    while let Some(child) = children(node).into_iter().find(Node::has_error) {
        node = child;
    }
    // An error node begins with the statements before the fault, which did parse.
    let stray = children(node).into_iter().find(|child| !child.is_named() && child.kind() != ";");
    stray.unwrap_or(node).start_byte()
}

/// Visits every node: checks the depth, and lists variables, comments, quotes and substitutions.
fn scan<'t>(root: Node<'t>, text: &str, script: &mut Script) -> Result<Vec<Node<'t>>, ParseError> {
    let mut substitutions = Vec::new();
    let mut pending = vec![(root, 0, false)];
    while let Some((node, depth, in_test)) = pending.pop() {
        if depth > MAX_DEPTH {
            return Err(ParseError::TooLarge);
        }
        let inside = children(node);
        match node.kind() {
            "comment" => script.comments.push(node.byte_range()),
            "command_substitution" | "process_substitution" => substitutions.push(node),
            "string" | "raw_string" | "ansi_c_string" | "heredoc_body"
                if script.quoted.last().is_none_or(|outer| outer.end <= node.start_byte()) =>
            {
                script.quoted.push(node.byte_range());
            }
            "simple_expansion"
            | "expansion"
            | "subscript"
            | "arithmetic_expansion"
            | "binary_expression"
            | "postfix_expression"
            | "unary_expression"
            | "parenthesized_expression" => {
                let fallback = node.kind() == "expansion"
                    && inside
                        .iter()
                        .any(|child| matches!(child.kind().trim_start_matches(':'), "-" | "=" | "+"));
                let assigns =
                    inside.iter().any(|child| ASSIGNING.split(' ').any(|sign| sign == child.kind()));
                for name in inside.iter().filter(|child| child.kind() == "variable_name") {
                    let mut span = name.byte_range();
                    if node.kind() == "simple_expansion"
                        && text[span.clone()].starts_with(|c: char| c.is_ascii_digit())
                    {
                        span.end = span.start + 1;
                    }
                    let guarded = fallback || in_test;
                    script.uses.push(Use { name: text[span.clone()].into(), span, guarded, assigns });
                }
            }
            _ => {}
        }
        let depth = depth + usize::from(!matches!(node.kind(), "list" | "pipeline" | "redirected_statement"));
        let in_test = in_test || node.kind() == "test_command";
        pending.extend(inside.into_iter().rev().map(|child| (child, depth, in_test)));
    }
    script.uses.sort_by_key(|used| used.span.start);
    Ok(substitutions)
}

/// The statements among sibling nodes. Keywords and comments are skipped.
fn block<'t>(nodes: impl IntoIterator<Item = Node<'t>>, text: &str) -> Vec<Statement> {
    let mut statements: Vec<Statement> = Vec::new();
    for node in nodes {
        if node.kind() != "&" {
            statements.extend(chain(node, text));
        } else if let Some(last) = statements.last_mut() {
            last.background = true;
        }
    }
    statements
}

/// Reads a run of `&&`, `||`, `|` and redirections. The grammar nests these by its own precedence, under
/// which `a && b 2>&1 | c` is a pipeline, so they are laid out flat and grouped again as the shell does.
fn chain(node: Node, text: &str) -> Option<Statement> {
    let mut pipelines: Vec<(Join, Vec<Statement>)> = vec![(Join::And, Vec::new())];
    let mut pending = vec![node];
    while let Some(node) = pending.pop() {
        let (_, members) = pipelines.last_mut()?;
        match node.kind() {
            "&&" => pipelines.push((Join::And, Vec::new())),
            "||" => pipelines.push((Join::Or, Vec::new())),
            "list" | "pipeline" | "redirected_statement" => pending.extend(children(node).into_iter().rev()),
            "file_redirect" | "herestring_redirect" | "heredoc_redirect" => {
                if members.is_empty() {
                    let command = Command { span: node.byte_range(), ..Command::default() };
                    members.push(Statement::new(node.byte_range(), Kind::Command(command)));
                }
                redirect(members.last_mut()?, node, text);
                if node.kind() == "heredoc_redirect" {
                    pending.extend(children(node).into_iter().rev());
                }
            }
            _ => members.extend(single(node, text)),
        }
    }
    let mut list = Vec::new();
    for (join, mut members) in pipelines {
        let span = members.first()?.span.start..members.iter().map(|member| member.span.end).max()?;
        let is_pipeline = members.len() > 1;
        let statement =
            if is_pipeline { Statement::new(span, Kind::Pipeline(members)) } else { members.pop()? };
        list.push((join, statement));
    }
    match list.len() {
        1 => list.pop().map(|(_, only)| only),
        _ => Some(Statement::new(node.byte_range(), Kind::List(list))),
    }
}

/// The grammar counts arguments that follow a redirection as part of it.
fn redirect(statement: &mut Statement, node: Node, text: &str) {
    statement.span.end = statement.span.end.max(node.end_byte());
    if let Kind::Command(command) = &mut statement.kind {
        command.input = here_document(node, text).or(command.input.take());
        let mut cursor = node.walk();
        let mut trailing = Command::default();
        for (field, targets) in [("destination", 1), ("argument", 0)] {
            node.children_by_field_name(field, &mut cursor)
                .for_each(|part| push_word(&mut trailing, part, text));
            let targets = targets.min(trailing.words.len());
            command.redirected_to.extend(trailing.words.drain(..targets));
            for word in trailing.words.drain(..) {
                command.span.end = word.span.end;
                command.words.push(word);
            }
        }
    }
}

fn here_document(node: Node, text: &str) -> Option<HereDocument> {
    let inside = children(node);
    let child = |kind| inside.iter().find(|child| child.kind() == kind);
    let (start, body, end) = (child("heredoc_start")?, child("heredoc_body")?, child("heredoc_end")?);
    let expansions = children(*body).into_iter().filter(|child| child.kind() != "heredoc_content");
    // The grammar leaves out the blanks and blank lines at its start.
    let line_end = text[..body.start_byte()].trim_end().len();
    Some(HereDocument {
        operator: node.start_byte()..start.end_byte(),
        body: line_end + text[line_end..end.start_byte()].find('\n')? + 1..end.start_byte(),
        expansions: expansions.map(|child| child.byte_range()).collect(),
        end: end.end_byte(),
    })
    .filter(|_| text[node.byte_range()].starts_with("<<"))
}

fn single(node: Node, text: &str) -> Option<Statement> {
    let inside = children(node);
    let field = |name| node.child_by_field_name(name);
    let source = |node: Node| text[node.byte_range()].to_owned();
    let looping = |variables, conditions| {
        let body = field("body").map(|body| block(children(body), text)).unwrap_or_default();
        Kind::Loop { variables, conditions, body }
    };
    let kind = match node.kind() {
        "command" | "declaration_command" | "unset_command" | "variable_assignments" => {
            Kind::Command(command(node, &inside, text))
        }
        "variable_assignment" => Kind::Command(command(node, &[node], text)),
        "test_command" => Kind::Test,
        "compound_statement" if inside.first()?.kind() == "((" => Kind::Test,
        "compound_statement" => Kind::Group(block(inside, text)),
        "subshell" => Kind::Subshell(block(inside, text)),
        "negated_command" => Kind::Not(block(inside, text)),
        "function_definition" => {
            Kind::Function { name: source(field("name")?), body: block(field("body"), text) }
        }
        "for_statement" => looping(vec![source(field("variable")?)], Vec::new()),
        "c_style_for_statement" => {
            let counters = inside.iter().filter_map(|child| child.child_by_field_name("name"));
            looping(counters.map(source).collect(), Vec::new())
        }
        "while_statement" => looping(Vec::new(), block(inside, text)),
        "case_statement" => {
            let items = inside.into_iter().filter(|child| child.kind() == "case_item");
            let branches = items.map(|item| block(children(item), text)).collect();
            Kind::Choice { conditions: Vec::new(), branches }
        }
        "if_statement" => {
            let (mut conditions, mut branches) = (Vec::new(), Vec::new());
            let later = inside.iter().copied().filter(|child| child.kind().ends_with("_clause"));
            for clause in std::iter::once(node).chain(later) {
                let parts = children(clause);
                let then = parts.iter().position(|part| part.kind() == "then").unwrap_or(0);
                conditions.extend(block(parts[..then].iter().copied(), text));
                branches.push(block(parts[then..].iter().copied(), text));
            }
            Kind::Choice { conditions, branches }
        }
        _ => return None,
    };
    Some(Statement::new(node.byte_range(), kind))
}

fn command(node: Node, inside: &[Node], text: &str) -> Command {
    let declares = node.kind() == "declaration_command";
    let mut command = Command { span: node.byte_range(), declares, ..Command::default() };
    for &child in inside {
        match child.kind() {
            "variable_assignment" => command.assignments.extend(assignment(child, text)),
            "comment" | "file_redirect" | "herestring_redirect" => {}
            _ => push_word(&mut command, child, text),
        }
    }
    command
}

/// The grammar cuts some words in two, so those that touch are joined again.
fn push_word(command: &mut Command, node: Node, text: &str) {
    let next = word(node, text);
    match command.words.last_mut() {
        Some(last) if last.span.end == next.span.start => {
            last.span.end = next.span.end;
            last.parts.extend(next.parts);
        }
        _ => command.words.push(next),
    }
}

fn assignment(node: Node, text: &str) -> Option<Assignment> {
    let name = node.child_by_field_name("name")?;
    let element = name.child_by_field_name("name");
    let value = node.child_by_field_name("value");
    let array = value.is_some_and(|value| value.kind() == "array");
    let values = match value {
        // Which element is set is not followed, so the whole array becomes unknown.
        _ if element.is_some() => vec![word(name, text)],
        Some(value) if array => {
            let elements = children(value).into_iter().filter(|child| child.is_named() && !child.is_extra());
            elements.map(|child| word(child, text)).collect()
        }
        value => value.map(|value| word(value, text)).into_iter().collect(),
    };
    Some(Assignment {
        span: node.byte_range(),
        name: text[element.unwrap_or(name).byte_range()].into(),
        appends: text[name.end_byte()..].starts_with("+="),
        values,
        array,
    })
}
