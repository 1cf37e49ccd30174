//! A container's `command` and `args` as one shell script whose offsets lead back to lines of the manifest.

use std::collections::BTreeMap;

use hpurun_shell::{
    Arg, Call, MAX_BYTES, ParseError, Script, Step, Tool, Variables, with_here_scripts_quoted,
};

use crate::activity::started;
use crate::yaml::Node;

/// How many scripts in quotes may lie inside each other.
const MAX_NESTING: usize = 4;

pub struct Program {
    /// The script after `sh -c`, or else the command line in quotes.
    pub text: String,
    pub script: Result<Script, ParseError>,
    /// Set if a shell runs the text.
    pub shell: Option<Shell>,
    /// The scripts in quotes that it runs, by the index of their step.
    pub nested: BTreeMap<usize, Program>,
    /// The offset at which each line of the manifest begins to count.
    lines: Vec<(usize, usize)>,
    variables: Variables,
}

pub struct Shell {
    /// Such as `bash`.
    pub name: String,
    /// Its own options, such as `-e`.
    pub options: Vec<String>,
    /// The line of the first argument after the script.
    pub further_argument: Option<usize>,
}

impl Program {
    /// `None` if the image decides what runs.
    pub fn of(container: &Node, file: &str) -> Option<Self> {
        let mut program = Self::outermost(container, file)?;
        let mut budget = MAX_BYTES;
        program.read_nested(MAX_NESTING, &mut budget);
        Some(program)
    }

    fn outermost(container: &Node, file: &str) -> Option<Self> {
        let command = container.items_at("command");
        let words: Vec<&Node> = command.iter().chain(container.items_at("args")).collect();
        let mut variables = Variables::default();
        for variable in container.items_at("env") {
            let value = variable.at("value").map(Node::text).filter(|value| !value.contains("$("));
            variables.set(variable.text_at("name"), value);
        }
        if container.get("envFrom").is_some() {
            variables.allow_others();
        }
        let line = Self::command_line(&words, variables.clone());
        if let Some(inline) = line.inline_script(&words, file, variables) {
            return Some(inline);
        }
        // With `args` alone the image's entrypoint runs, and only hpurun's own images are known to have one.
        match command {
            [] if words.is_empty() || !container.text_at("image").contains("hpurun") => None,
            [] => Some(Self::new(
                format!("hpurun {}", line.text),
                vec![(0, words[0].line)],
                None,
                line.variables,
            )),
            _ => Some(line),
        }
    }

    fn new(text: String, lines: Vec<(usize, usize)>, shell: Option<Shell>, variables: Variables) -> Self {
        let (text, lines) = match with_here_scripts_quoted(&text) {
            None => (text, lines),
            Some(requoted) => {
                let starts = std::iter::once(0).chain(requoted.match_indices('\n').map(|(end, _)| end + 1));
                let ends = text.match_indices('\n').map(|(end, _)| end).chain([text.len()]);
                let lines = starts.zip(ends.map(|end| line_at(&lines, end))).collect();
                (requoted, lines)
            }
        };
        Self { script: Script::parse(&text), text, shell, nested: BTreeMap::new(), lines, variables }
    }

    fn command_line(words: &[&Node], variables: Variables) -> Self {
        let (mut text, mut lines) = (String::new(), Vec::new());
        for word in words {
            lines.push((text.len(), word.line));
            text += &format!("'{}' ", word.text().replace('\'', r"'\''"));
        }
        Self::new(text, lines, None, variables)
    }

    fn inline_script(&self, words: &[&Node], file: &str, variables: Variables) -> Option<Self> {
        let steps = self.steps();
        let step = steps.first()?;
        let call = Call::of(&step.args).filter(|call| call.tool == Tool::Shell)?;
        call.inline_script()?;
        let index = words.len().checked_sub(call.rest.len())?;
        let options = &step.program()[1..step.program().len() - call.rest.len()];
        let shell = Shell {
            name: step.name().into(),
            options: options.iter().map(|option| option.text.clone()).collect(),
            further_argument: match &words[index + 1..] {
                // The script's `$0`, by custom.
                [name] if ["sh", "bash", "_", "--"].contains(&name.text()) => None,
                further => further.first().map(|word| word.line),
            },
        };
        let scalar = words[index].scalar()?;
        // Kubernetes turns `$$` into `$` before the shell sees it. Any other `$$` is the shell's own.
        let text = scalar.text.replace("$$(", "$(").replace("$${", "${");
        let (range, first_line) = &scalar.source;
        let source = file.get(range.clone()).unwrap_or_default();
        let line_ends: Vec<usize> = source.match_indices('\n').map(|(offset, _)| offset).collect();
        let lines =
            align(&text, source, |offset| first_line + line_ends.partition_point(|end| *end < offset));
        Some(Self::new(text, lines, Some(shell), variables))
    }

    /// `budget` is the number of bytes that may still be parsed.
    fn read_nested(&mut self, depth: usize, budget: &mut usize) {
        let mut nested = BTreeMap::new();
        for (index, step) in self.steps().iter().enumerate().filter(|_| depth > 0) {
            let Some((words, shell)) = quoted_script(step) else { continue };
            let text = Vec::from_iter(words.iter().map(Arg::as_script)).join(" ");
            let Some((first, left)) = words.first().zip(budget.checked_sub(text.len() + 100)) else {
                continue;
            };
            *budget = left;
            let source = self.text.get(first.word.start..step.command.span.end).unwrap_or_default();
            // Where the outer shell has filled variables in, the script no longer follows its source.
            let source = if source.starts_with('\'') || !source.contains('$') { source } else { "" };
            let lines = align(&text, source, |offset| self.line(first.word.start + offset));
            let mut inner = Self::new(text, lines, Some(shell), step.named.clone());
            inner.read_nested(depth - 1, budget);
            nested.insert(index, inner);
        }
        self.nested = nested;
    }

    pub fn is_eval(&self) -> bool {
        self.shell.as_ref().is_some_and(|shell| shell.name == "eval")
    }

    /// It, and the scripts in quotes at any depth.
    pub fn with_nested(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.nested.values().flat_map(Self::with_nested)).collect()
    }

    pub fn steps(&self) -> Vec<Step<'_>> {
        let options: Vec<&str> =
            self.shell.iter().flat_map(|shell| &shell.options).map(String::as_str).collect();
        self.script.as_ref().map(|script| script.trace(self.variables.clone(), &options)).unwrap_or_default()
    }

    /// The manifest's line for an offset in the text.
    pub fn line(&self, offset: usize) -> usize {
        line_at(&self.lines, offset)
    }

    /// The offsets within a span at which a new line of the manifest begins.
    pub fn line_starts(&self, span: std::ops::Range<usize>) -> impl Iterator<Item = usize> {
        let after = self.lines.partition_point(|(start, _)| *start <= span.start);
        self.lines[after..].iter().map(|(start, _)| *start).take_while(move |start| *start < span.end)
    }
}

fn line_at(lines: &[(usize, usize)], offset: usize) -> usize {
    let after = lines.partition_point(|(start, _)| *start <= offset);
    lines.get(after.saturating_sub(1)).map_or(1, |(_, line)| *line)
}

/// The words of the script that a step gives to `eval` or to a shell, also through launchers.
fn quoted_script<'s>(step: &'s Step) -> Option<(&'s [Arg], Shell)> {
    let shell = |name: &str, options| Shell { name: name.into(), options, further_argument: None };
    if step.name() == "eval" {
        let inherited = [("errexit", step.context.errexit), ("pipefail", step.context.pipefail)];
        let options = inherited.into_iter().filter(|(_, on)| *on).map(|(name, _)| name.into());
        return Some((&step.program()[1..], shell("eval", options.collect())));
    }
    let mut args = started(&step.args);
    for _ in 0..MAX_NESTING {
        let call = Call::of(args)?;
        if call.inline_script().is_some() {
            let options = args[1..args.len() - call.rest.len()].iter().map(|option| option.text.clone());
            return Some((&call.rest[..1], shell(args[0].file_name(), options.collect())));
        }
        args = started(Some(call.rest).filter(|_| matches!(call.tool, Tool::Mpirun | Tool::Srun))?);
    }
    None
}

/// Folding and quoting change a text's blanks and add characters to its source, but keep the rest in order.
/// `line_at` gives the line of an offset in the source.
fn align(text: &str, source: &str, line_at: impl Fn(usize) -> usize) -> Vec<(usize, usize)> {
    let mut lines = vec![(0, line_at(0))];
    let mut source = source.char_indices();
    for (offset, wanted) in text.char_indices().filter(|(_, c)| !c.is_whitespace()) {
        let Some((at, _)) = source.find(|(_, c)| *c == wanted) else { break };
        if lines.last().is_some_and(|(_, line)| *line != line_at(at)) {
            lines.push((offset, line_at(at)));
        }
    }
    lines
}
