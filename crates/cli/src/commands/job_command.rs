//! The hpurun command inside a job. It is read as the Pod will read it, so that a slip shows before the queue.

use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, CommandFactory};
use hpurun_core::{Error, Result, parse_duration, variables};
use hpurun_job::{Job, Site};

pub struct JobCommand {
    words: Vec<String>,
    grammar: clap::Command,
    matches: ArgMatches,
}

impl JobCommand {
    pub fn parse(words: &[String]) -> Result<Self> {
        let words = words.strip_prefix(&["hpurun".to_owned()]).unwrap_or(words).to_vec();
        let name = words.first().map_or("", String::as_str);
        let mut cli = crate::Cli::command();
        cli.build();
        let Some(grammar) = cli.find_subcommand(name) else {
            let script = &words[usize::from(["python", "python3"].contains(&name))..];
            let script = shlex::try_join(script.iter().map(String::as_str)).unwrap_or_default();
            return Err(Error::usage(format!("what follows -- is an hpurun command, and {name:?} is none"))
                .fix(format!("for a script or program of your own: -- run {script}")));
        };
        if ["submit", "status", "logs", "cancel"].contains(&name) {
            return Err(Error::usage(format!("`{name}` needs your kubectl, which a job does not have"))
                .fix(format!("run `hpurun {name}` here")));
        }
        let matches = grammar.clone().try_get_matches_from(&words).map_err(|error| {
            let text = error.render().to_string();
            let cause = text.split("\n\nUsage").next().unwrap_or_default().trim_start_matches("error: ");
            let cause = cause.split("\n\nFor more").next().unwrap_or_default().replace("\n\n", "\n");
            Error::usage(format!("the job's command would not start: {cause}"))
                .fix(format!("hpurun {name} --help"))
        })?;
        Ok(Self { grammar: grammar.clone(), matches, words })
    }

    /// What to call the job: after its script, or else the command.
    pub fn name(&self) -> String {
        let script = self.script().and_then(|script| Path::new(script).file_stem()?.to_str());
        script.unwrap_or(&self.words[0]).to_owned()
    }

    /// Whether it trains a built-in model.
    pub fn needs_engine(&self) -> bool {
        ["train", "bench", "compare", "validate"].contains(&self.words[0].as_str()) && self.script().is_none()
    }

    /// The Python file that it runs.
    pub fn python_file(&self) -> Option<&str> {
        self.script().filter(|script| script.ends_with(".py"))
    }

    fn script(&self) -> Option<&str> {
        self.grammar.get_positionals().find_map(|positional| self.typed(positional))
    }

    /// The command with a rank for each card, unless it has a count of its own.
    pub fn for_cards(&self, cards: u32, cards_per_node: u32) -> Result<Vec<String>> {
        let mut added = Vec::new();
        if let Some(ranks) =
            self.grammar.get_arguments().find(|arg| arg.get_short() == Some('n')).filter(|_| cards > 0)
        {
            let nodes = cards.div_ceil(cards_per_node);
            let by_node = |each: &str| each.parse().map(|each: u32| each.saturating_mul(nodes));
            match self.typed(ranks).map(str::parse).or(self.flag("nproc-per-node").map(by_node)) {
                None => added.extend(["-n".to_owned(), cards.to_string()]),
                Some(Ok(ranks)) if ranks > cards => {
                    return Err(Error::usage(format!(
                        "the command starts {ranks} ranks, but --cards is {cards}"
                    ))
                    .fix("each rank needs a card of its own: leave the count out, and --cards sets it"));
                }
                Some(_) => {}
            }
        }
        if self.words[0] == "check" && cards > 0 && self.flag("cards").is_none() {
            added.extend(["--cards".to_owned(), cards.min(cards_per_node).to_string()]);
        }
        Ok([&self.words[..1], &added, &self.words[1..]].concat())
    }

    /// The command's own flags win over the job's variables, so the job is brought in line with them.
    pub fn align(&self, job: &mut Job, site: &Site) -> Result<()> {
        if let Some(grace) = self.flag("grace") {
            job.grace = parse_duration(grace).map_err(Error::usage)?;
        }
        let Some(out) = self.flag("out") else { return Ok(()) };
        let folder = Path::new(job.working_dir.as_ref().unwrap_or(&site.storage.home)).join(out);
        if job.array.is_some() {
            return Err(Error::usage("every copy of the array would write to the same --out")
                .fix("leave --out out, and each gets a run folder of its own"));
        }
        if site.volume_of(&folder).is_none() {
            tracing::warn!(
                fix = "leave --out out",
                "{} is on no volume, so it ends with the Pod",
                folder.display()
            );
        }
        job.env.insert(variables::OUT.into(), folder.display().to_string());
        if job.retries == 0 {
            // The folder is not this job's alone, so resuming in it is for the user to ask.
            job.env.insert(variables::RESUME.into(), "false".into());
        }
        Ok(())
    }

    fn flag(&self, long: &str) -> Option<&str> {
        self.typed(self.grammar.get_arguments().find(|arg| arg.get_long() == Some(long))?)
    }

    /// An argument's first value, if the command line itself gave one.
    fn typed(&self, arg: &Arg) -> Option<&str> {
        let id = arg.get_id().as_str();
        let values = self
            .matches
            .get_raw(id)
            .filter(|_| self.matches.value_source(id) == Some(ValueSource::CommandLine));
        values?.next()?.to_str()
    }
}
