//! What an hpurun command in a manifest starts, read by hpurun's own parser.

use hpurun_request::Request;
use hpurun_shell::{Arg, Call};

pub struct Launch<'a> {
    pub request: Request,
    /// The most that run at once. `None` leaves it to hpurun's default.
    pub ranks: Option<u32>,
    /// The user's script or program with its arguments, if there is one.
    pub program: &'a [Arg],
}

impl<'a> Launch<'a> {
    /// `None` if the text does not decide it.
    pub fn of(hpurun: &Call<'a>, nodes: u32) -> Option<Self> {
        // A value that only the shell knows is tried twice, and counts as long as the ranks do not depend on it.
        let parse =
            |stand_in| Request::parse(hpurun.rest.iter().map(|arg| with_stand_in(arg, stand_in))).ok();
        let (request, other) = (parse("1")?, parse("2")?);
        let script = request.script().cloned().unwrap_or_default();
        let program = &hpurun.rest[hpurun.rest.len().checked_sub(script.command.len())?..];
        // Such a module is a launcher, whose flags are not read here.
        let is_launcher =
            |name: &Arg| ["torch.", "accelerate."].iter().any(|start| name.text.starts_with(start));
        if request.rank_count() != other.rank_count()
            || script.module && program.first().is_some_and(is_launcher)
        {
            return None;
        }
        Some(Self { ranks: request.rank_count().total(nodes), request, program })
    }
}

fn with_stand_in(arg: &Arg, stand_in: &str) -> String {
    match (arg.known(), arg.text.split_once('=')) {
        (Some(text), _) => text.to_owned(),
        (None, Some((flag, _))) if flag.starts_with('-') => format!("{flag}={stand_in}"),
        (None, _) => stand_in.to_owned(),
    }
}
