//! A container's `command` and `args` as one shell script whose offsets lead back to lines of the manifest.

use hpurun_shell::{Call, ParseError, Script, Step, Tool, Variables};

use crate::yaml::Node;

pub struct Program {
    /// The script after `sh -c`, or else the command line in quotes.
    pub text: String,
    pub script: Result<Script, ParseError>,
    /// Set if a shell runs the text.
    pub shell: Option<Shell>,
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
        let command = container.items_at("command");
        let words: Vec<&Node> = command.iter().chain(container.items_at("args")).collect();
        let mut variables = Variables::default();
        for variable in container.items_at("env") {
            let value = variable.at("value").map(Node::text).filter(|value| !value.contains("$("));
            variables.set(variable.text_at("name"), value);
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
        Self { script: Script::parse(&text), text, shell, lines, variables }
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
        let lines = align(&text, file.get(range.clone()).unwrap_or_default(), *first_line);
        Some(Self::new(text, lines, Some(shell), variables))
    }

    pub fn steps(&self) -> Vec<Step<'_>> {
        let options: Vec<&str> =
            self.shell.iter().flat_map(|shell| &shell.options).map(String::as_str).collect();
        self.script.as_ref().map(|script| script.steps(self.variables.clone(), &options)).unwrap_or_default()
    }

    /// The manifest's line for an offset in the text.
    pub fn line(&self, offset: usize) -> usize {
        let after = self.lines.partition_point(|(start, _)| *start <= offset);
        self.lines.get(after.saturating_sub(1)).map_or(1, |(_, line)| *line)
    }

    /// The offsets within a span at which a new line of the manifest begins.
    pub fn line_starts(&self, span: std::ops::Range<usize>) -> impl Iterator<Item = usize> {
        let after = self.lines.partition_point(|(start, _)| *start <= span.start);
        self.lines[after..].iter().map(|(start, _)| *start).take_while(move |start| *start < span.end)
    }
}

/// Folding and quoting change a scalar's blanks and add characters to its source, but keep the rest in order.
fn align(text: &str, source: &str, mut line: usize) -> Vec<(usize, usize)> {
    let mut lines = vec![(0, line)];
    let mut source = source.chars();
    for (offset, wanted) in text.char_indices().filter(|(_, c)| !c.is_whitespace()) {
        let before = line;
        line += source.by_ref().take_while(|c| *c != wanted).filter(|c| *c == '\n').count();
        if line != before {
            lines.push((offset, line));
        }
    }
    lines
}
