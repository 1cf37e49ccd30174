//! The hpurun command inside a job. It is parsed as the Pod will parse it, so that a mistake shows before the queue.

use std::path::Path;

use hpurun_core::{Error, Result, variables};
use hpurun_job::{Job, Site};
use hpurun_request::{RankCount, Request};

pub struct JobCommand {
    /// As the user typed them, which is how the manifest shows them.
    words: Vec<String>,
    pub request: Request,
}

impl JobCommand {
    pub fn parse(words: &[String]) -> Result<Self> {
        let words = words.strip_prefix(&["hpurun".to_owned()]).unwrap_or(words).to_vec();
        let name = words.first().map_or("", String::as_str);
        let mut request = Request::parse(&words).map_err(|error| {
            if Request::is_command(name) {
                let message = format!("the job's command would not start: {error}");
                return Error::usage(message).fix(format!("hpurun {name} --help"));
            }
            let script = &words[usize::from(["python", "python3"].contains(&name))..];
            let script = shlex::try_join(script.iter().map(String::as_str)).unwrap_or_default();
            Error::usage(format!("an hpurun command must follow --, and {name:?} is not one"))
                .fix(format!("to run your own script or program, write: -- run {script}"))
        })?;
        if request.python_mut().is_some_and(|python| python.requirements.is_some()) {
            return Err(Error::usage("the job would install its requirements while it holds cards")
                .fix("move --requirements before the --"));
        }
        if request.needs_kubectl() {
            let name = request.name();
            return Err(Error::usage(format!("`{name}` needs your kubectl, which a job does not have"))
                .fix(format!("run `hpurun {name}` here")));
        }
        Ok(Self { words, request })
    }

    pub fn script(&self) -> Option<&Path> {
        self.request.script()?.command.first().map(Path::new)
    }

    /// What to call the job: after its script, or else the command.
    pub fn name(&self) -> &str {
        self.script().and_then(|script| script.file_stem()?.to_str()).unwrap_or(self.request.name())
    }

    /// The command with one rank per card, unless it has a count of its own.
    pub fn for_cards(&self, cards: u32, cards_per_node: u32) -> Result<Vec<String>> {
        let mut added = Vec::new();
        let count = self.request.rank_count();
        if let Some(ranks) =
            count.total(cards.div_ceil(cards_per_node)).filter(|&ranks| cards > 0 && ranks > cards)
        {
            let fix = match self.request.takes_rank_count() {
                true => {
                    "each rank needs its own card: remove the number of ranks, and --cards sets it".into()
                }
                false => format!("each rank needs its own card: submit the job with --cards {ranks}"),
            };
            return Err(
                Error::usage(format!("the command starts {ranks} ranks, but --cards is {cards}")).fix(fix)
            );
        }
        if cards > 0 && count == RankCount::Unstated && self.request.takes_rank_count() {
            added.extend(["-n".to_owned(), cards.to_string()]);
        }
        if cards > 0 && matches!(&self.request, Request::Check(check) if check.cards.is_none()) {
            added.extend(["--cards".to_owned(), cards.min(cards_per_node).to_string()]);
        }
        let after_name =
            self.words.iter().position(|word| word == self.request.name()).map_or(0, |at| at + 1);
        Ok([&self.words[..after_name], &added, &self.words[after_name..]].concat())
    }

    /// The command's own flags override the job's variables, so the job is changed to match them.
    pub fn align(&self, job: &mut Job, site: &Site) -> Result<()> {
        job.grace = self.request.grace().unwrap_or(job.grace);
        let Some(out) = self.request.out() else { return Ok(()) };
        let folder = Path::new(job.folder(site)).join(out);
        if job.array.is_some() {
            return Err(Error::usage("every copy of the array would write to the same --out")
                .fix("remove --out, and each copy gets its own run folder"));
        }
        if site.volume_of(&folder).is_none() {
            let fix = "remove --out to use the default run folder";
            tracing::warn!(fix, "{} is not on a volume, so it is deleted with the Pod", folder.display());
        }
        job.env.insert(variables::OUT.into(), folder.display().to_string());
        if job.retries == 0 {
            // Other jobs may have used the folder, so resuming in it is for the user to ask.
            job.env.insert(variables::RESUME.into(), "false".into());
        }
        Ok(())
    }
}
