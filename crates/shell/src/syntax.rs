//! The syntax of a script, reduced to what decides which programs run, and with which status it ends.

/// Byte offsets into the script.
pub type Span = std::ops::Range<usize>;

#[derive(Debug, Default)]
pub struct Script {
    /// The text that all spans refer to.
    pub text: String,
    pub statements: Vec<Statement>,
    /// The content of every command and process substitution, at any depth.
    pub substitutions: Vec<Statement>,
    /// Every place where a variable is read.
    pub uses: Vec<Use>,
    /// Comments, from their `#`.
    pub comments: Vec<Span>,
    /// Quoted strings and here-documents, in order and without the ones nested in them.
    pub quoted: Vec<Span>,
}

#[derive(Debug)]
pub struct Use {
    pub name: String,
    pub span: Span,
    /// Whether the script expects that it may be unset: `${NAME:-default}` and the like, or inside a test.
    pub guarded: bool,
    /// Whether it may also be set there, as in `${NAME:=default}` or `((NAME++))`.
    pub assigns: bool,
}

/// A command of any kind, with its redirections.
#[derive(Debug)]
pub struct Statement {
    /// Its position, without a closing `;` or `&`.
    pub span: Span,
    pub background: bool,
    pub kind: Kind,
}

#[derive(Debug)]
pub enum Kind {
    /// A program, a builtin or assignments.
    Command(Command),
    /// `[ ... ]`, `[[ ... ]]` or `(( ... ))`.
    Test,
    /// Two or more statements joined by `|`.
    Pipeline(Vec<Statement>),
    /// Two or more statements joined by `&&` and `||`. The first counts as joined by [`Join::And`].
    List(Vec<(Join, Statement)>),
    /// `! statement`.
    Not(Vec<Statement>),
    /// `{ ... }`.
    Group(Vec<Statement>),
    /// `( ... )`.
    Subshell(Vec<Statement>),
    /// `if` or `case`.
    Choice {
        /// What is run to choose a branch.
        conditions: Vec<Statement>,
        /// At most one of these runs.
        branches: Vec<Vec<Statement>>,
    },
    /// `for`, `while` or `until`.
    Loop {
        /// The variables that the loop itself sets.
        variables: Vec<String>,
        /// What runs before each iteration.
        conditions: Vec<Statement>,
        body: Vec<Statement>,
    },
    Function {
        name: String,
        body: Vec<Statement>,
    },
}

/// What joins a statement to the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Join {
    /// `&&`
    And,
    /// `||`
    Or,
}

/// A simple command. For `export A=1` and other declarations, the words are `export` and any flags and bare names.
#[derive(Debug, Default)]
pub struct Command {
    pub span: Span,
    /// Assignments before the program's name, or those of a declaration.
    pub assignments: Vec<Assignment>,
    pub words: Vec<Word>,
    /// Whether it is `export`, `declare`, `typeset`, `readonly` or `local`.
    pub declares: bool,
    /// What its redirections name.
    pub(crate) redirected_to: Vec<Word>,
    pub(crate) input: Option<HereDocument>,
}

#[derive(Debug)]
pub(crate) struct HereDocument {
    /// Such as `<<'END'`.
    pub operator: Span,
    pub body: Span,
    /// The variables and substitutions in the body.
    pub expansions: Vec<Span>,
    /// The end of its closing word.
    pub end: usize,
}

/// `NAME=value`.
#[derive(Debug)]
pub struct Assignment {
    pub span: Span,
    pub name: String,
    /// Whether it is written `+=`.
    pub appends: bool,
    /// The value, or the elements of an array.
    pub values: Vec<Word>,
    /// Whether the value is written `( ... )`.
    pub array: bool,
}

/// A word before expansion.
#[derive(Debug)]
pub struct Word {
    pub span: Span,
    /// Its parts, each with whether it is quoted.
    pub parts: Vec<(Part, bool)>,
}

#[derive(Debug)]
pub enum Part {
    /// Text, with quotes and escapes removed.
    Text(String),
    /// `$NAME`, `${NAME}` or `${NAME:-default}`.
    Variable {
        name: String,
        /// The value that is used when it is unset.
        default: Option<Word>,
        /// Whether that is also used when it is empty.
        or_empty: bool,
        span: Span,
    },
    /// `${NAME[@]}`.
    Elements(String, Span),
    /// `$(( ... ))`.
    Arithmetic(Arithmetic, Span),
    /// Something that is known only at run time, such as `$(date)`.
    Opaque(Span),
}

#[derive(Debug)]
pub enum Arithmetic {
    /// A number or a variable's name.
    Operand(String),
    /// One of `+ - * / %`, with its operands.
    Binary(char, Box<[Arithmetic; 2]>),
    Other,
}

/// Whether an offset is inside one of these spans, which are in order and do not overlap.
pub fn in_spans(spans: &[Span], offset: usize) -> bool {
    spans.get(spans.partition_point(|span| span.end <= offset)).is_some_and(|span| span.contains(&offset))
}

impl Script {
    /// Every statement at any depth, including those in substitutions.
    pub fn all_statements(&self) -> impl Iterator<Item = &Statement> {
        self.statements.iter().chain(&self.substitutions).flat_map(Statement::descendants)
    }

    pub fn uses_in(&self, span: &Span) -> &[Use] {
        let before = |offset: usize| self.uses.partition_point(|used| used.span.start < offset);
        &self.uses[before(span.start)..before(span.end)]
    }
}

impl Statement {
    pub(crate) fn new(span: Span, kind: Kind) -> Self {
        Self { span, background: false, kind }
    }

    pub fn children(&self) -> Vec<&Statement> {
        match &self.kind {
            Kind::Command(_) | Kind::Test => Vec::new(),
            Kind::List(members) => members.iter().map(|(_, member)| member).collect(),
            Kind::Pipeline(body)
            | Kind::Not(body)
            | Kind::Group(body)
            | Kind::Subshell(body)
            | Kind::Function { body, .. } => body.iter().collect(),
            Kind::Choice { conditions, branches } => {
                conditions.iter().chain(branches.iter().flatten()).collect()
            }
            Kind::Loop { conditions, body, .. } => conditions.iter().chain(body).collect(),
        }
    }

    /// This statement and all inside it, outer ones first.
    pub fn descendants(&self) -> Vec<&Statement> {
        let (mut found, mut pending) = (Vec::new(), vec![self]);
        while let Some(statement) = pending.pop() {
            found.push(statement);
            pending.extend(statement.children().into_iter().rev());
        }
        found
    }

    /// The variables that this statement itself may set, apart from the statements inside it.
    pub fn defines(&self) -> Vec<&str> {
        match &self.kind {
            Kind::Command(command) => command.defines(),
            Kind::Loop { variables, .. } => variables.iter().map(String::as_str).collect(),
            _ => Vec::new(),
        }
    }

    pub fn command(&self) -> Option<&Command> {
        match &self.kind {
            Kind::Command(command) => Some(command),
            _ => None,
        }
    }
}

impl Command {
    /// The word at `index`, if it is plain text.
    pub fn literal(&self, index: usize) -> Option<&str> {
        match self.words.get(index)?.parts.as_slice() {
            [(Part::Text(text), _)] => Some(text),
            _ => None,
        }
    }

    /// The variables that this command may set in the shell that runs it.
    pub fn defines(&self) -> Vec<&str> {
        let persistent = self.declares || self.words.is_empty();
        let assigned =
            self.assignments.iter().filter(|_| persistent).map(|assignment| assignment.name.as_str());
        let reads = matches!(self.literal(0), Some("read" | "mapfile" | "readarray" | "getopts" | "let"))
            || (self.literal(0), self.literal(1)) == (Some("printf"), Some("-v"));
        let named = (1..self.words.len()).filter(|_| reads).filter_map(|index| self.literal(index));
        assigned.chain(named.filter_map(|word| word.split(['=', '+']).next())).collect()
    }
}
