//! A body that is only one launch needs no script: its exports become the job's variables and its `cd` the
//! working folder.

use hpurun_core::{secrets, variables};
use hpurun_job::{Job, Task};
use hpurun_shell::{Arg, Call, Join, Kind, Script, Statement, Step};

use crate::allocation::Allocation;
use crate::body::Body;
use crate::edits::Edits;
use crate::launch::Launch;
use crate::script::Context;
use crate::settings;

#[derive(Default)]
pub struct Direct {
    variables: Vec<(String, String)>,
    /// Assignments without `export`, which reach the program only if the job has the variable already.
    assigned: Vec<String>,
    folders: Vec<String>,
    command: Vec<String>,
}

/// `launches` are those of the script, by where their statements begin.
pub fn find(
    script: &Script,
    steps: &[Step],
    edits: &Edits,
    launches: Vec<(usize, Launch)>,
    allocation: &Allocation,
) -> Option<Direct> {
    let [(start, launch)] = <[_; 1]>::try_from(launches).ok()?;
    let plain = |statement: &Statement| match &statement.kind {
        _ if statement.background => false,
        Kind::Command(command) => command.span == statement.span || is_dropped(statement, edits, start),
        Kind::List(members) => members.iter().all(|(join, _)| *join == Join::And),
        _ => is_dropped(statement, edits, start),
    };
    let substitutes = script.substitutions.iter().any(|inner| !edits.covers(inner.span.start));
    if substitutes || !script.statements.iter().flat_map(Statement::descendants).all(plain) {
        return None;
    }
    let mut direct = Direct::default();
    let mut steps =
        steps.iter().filter(|step| !step.context.substituted && !is_dropped(step.statement, edits, start));
    let launching = loop {
        let step = steps.next()?;
        match &Vec::from_iter(step.args.iter().map(|arg| arg.text.as_str()))[..] {
            _ if step.statement.span.start == start => break step,
            ["export"] => direct.export(step)?,
            // One that is exported already, such as PATH, would pass its new value on.
            [] if step.assigned.iter().all(|(name, _)| !name.ends_with("PATH")) => {
                let was_exported = |name: &str| direct.variables.iter().any(|(exported, _)| exported == name);
                step.assigned.iter().all(|(name, _)| !was_exported(name)).then_some(())?;
                direct.assigned.extend(step.assigned.iter().map(|(name, _)| name.to_string()));
            }
            ["set", options @ ..]
                if options.iter().all(|option| {
                    option.trim_matches(|c| "-euxo".contains(c)).is_empty() || *option == "pipefail"
                }) => {}
            ["cd", folder] if *folder != "-" => direct.folders.push(step.args[1].known()?.into()),
            _ => return None,
        }
    };
    // A manifest never contains shell code.
    let inline = launch.prefix.iter().any(|word| word == "-c")
        || Call::of(&launch.rest).is_some_and(|call| call.inline_script().is_some());
    let (options, replaces) = (launch.options(allocation), launch.replaces());
    if steps.next().is_some()
        || options.iter().chain([&replaces]).any(|word| word.contains(['$', '`']))
        || inline
    {
        return None;
    }
    direct.export(launching)?;
    for variable in &launch.variables {
        let (name, value) = variable.known()?.split_once('=')?;
        direct.variables.push((name.into(), value.into()));
    }
    direct.command.push("run".into());
    direct.command.extend(options);
    direct.variables.push((variables::REPLACES.into(), replaces));
    direct.command.extend(launch.prefix);
    direct
        .command
        .extend(launch.rest.iter().map(|arg| Arg::known(arg).map(String::from)).collect::<Option<Vec<_>>>()?);
    // Whoever can list the namespace's jobs can read a manifest.
    let mut shown = direct.command.clone();
    shown.extend(direct.variables.iter().map(|(name, value)| format!("{name}={value}")));
    let has_key = direct.variables.iter().any(|(name, _)| name.ends_with("KEY"));
    (!has_key && secrets::mask_command(&shown) == shown).then_some(direct)
}

fn is_dropped(statement: &Statement, edits: &Edits, launch: usize) -> bool {
    !statement.span.contains(&launch)
        && edits.covers(statement.span.start)
        && edits.covers(statement.span.end - 1)
}

impl Direct {
    fn export(&mut self, step: &Step) -> Option<()> {
        for (name, value) in &step.assigned {
            self.variables.push((name.to_string(), value.known()?.into()));
        }
        Some(())
    }
}

/// Makes the launch the job's command, if nothing needs a script.
pub fn fill(body: &Body, context: &Context, job: &mut Job) -> bool {
    let settings = &context.settings;
    let Some(direct) =
        body.direct.as_ref().filter(|_| settings.indices.is_empty() && settings.signal.is_none())
    else {
        return false;
    };
    let is_exported = |name: &String| job.env.contains_key(name) || name.starts_with("SLURM");
    if direct.assigned.iter().any(is_exported) {
        return false;
    }
    job.task = Task::Hpurun(direct.command.clone());
    job.env.extend(context.variables.iter().map(|(name, value)| (name.to_string(), value.clone())));
    job.env.extend(direct.variables.iter().cloned());
    for folder in &direct.folders {
        job.working_dir = Some(settings::change_folder(job.folder(context.site), folder));
    }
    true
}
