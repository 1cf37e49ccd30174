//! Rewrites a script in place, so that all that is not Slurm's stays as its author wrote it.

use std::collections::BTreeMap;

use hpurun_job::site::CardDevice;
use hpurun_shell::{Arg, Call, Effect, Script, Span, Step, Tool, Wrapper};

use super::analysis::{pipelines, tolerated, unexported};
use super::cards::piles_up;
use super::{Outer, Rewriter};
use crate::direct::{self, Direct};
use crate::edits::Edits;
use crate::launch::{self, Launch, Parsed, Place, Ranks};
use crate::slurm_only::{self, Reason, lists_hosts};
use crate::variables::OF_A_TASK;

impl Rewriter<'_, '_> {
    pub(super) fn rewrite(&mut self, script: &Script, outer: &Outer) -> (String, Option<Direct>) {
        let line_ends: Vec<usize> = script.text.match_indices('\n').map(|(offset, _)| offset).collect();
        let line_at = |offset| {
            outer
                .first_line
                .map_or(outer.line, |first| first + line_ends.partition_point(|end| *end < offset))
        };
        let line_of = |step: &Step| line_at(step.statement.span.start);
        let mut variables = self.variables.clone();
        variables.extend(&outer.place.variables);
        if outer.place.copies != Ranks::Single {
            OF_A_TASK.split(' ').for_each(|name| variables.set(name, None));
        }
        let steps = script.steps(variables, &[]);
        self.check_slips(script, &steps, line_at);
        self.find_cuda_words(script);
        let (tolerated, pipelines, unexported) = (tolerated(script), pipelines(script), unexported(script));
        let (mut edits, mut dropped, mut launches) = (Edits::default(), Vec::new(), Vec::new());
        let mut function_launches = false;
        let (mut others, mut visible) = (Vec::new(), outer.place.visible);
        for (index, step) in steps.iter().enumerate().filter(|(_, step)| !step.context.substituted) {
            let (line, span) = (line_of(step), &step.statement.span);
            let output_is_used = pipelines.contains_key(&span.start) || *span != step.command.span;
            if let Some(signal) = slurm_only::signal_to_own_steps(step) {
                self.needs_script = true;
                self.translate(
                    step,
                    line,
                    &step.command.span,
                    format!("signal_launches {signal}"),
                    &mut edits,
                );
                continue;
            }
            match slurm_only::reason(step) {
                Some(Reason::Query) if output_is_used && lists_hosts(step) => {
                    self.translate(step, line, &step.command.span, "job_hosts".into(), &mut edits);
                    continue;
                }
                Some(reason) => {
                    dropped.push((step, reason));
                    continue;
                }
                None => {}
            }
            let place = Place {
                allocation: self.allocation,
                variables: step.named.clone(),
                copies: outer.place.copies.clone(),
                srun: outer.place.srun.clone(),
                visible: self.chosen_gpus(step, line).unwrap_or(visible),
                repeated: outer.place.repeated || step.context.repeated || step.context.in_function,
                background: outer.place.background || step.context.background,
                piles_up: outer.place.piles_up || piles_up(&steps[index..]),
            };
            if step.name() == "wait" {
                self.in_background = 0;
            }
            if step.command.declares || step.args.is_empty() {
                visible = place.visible;
            }
            let tolerated = outer.tolerated || tolerated.contains(&span.start);
            let parsed = if step.calls_function && !launch::starts_ranks(step) {
                Parsed::Other
            } else {
                launch::read(&step.args, &place)
            };
            function_launches |= step.context.in_function && !matches!(parsed, Parsed::Other);
            match parsed {
                Parsed::Launch(mut launch) => {
                    self.check(script, step, &launch, &place, line);
                    let quoted = Call::of(&launch.rest).and_then(|call| call.inline_script());
                    if let Some(changed) =
                        quoted.and_then(|text| self.rank_script(text, &step.named, 1, line))
                    {
                        edits.replace(&changed.word, changed.source());
                        launch
                            .rest
                            .iter_mut()
                            .filter(|arg| arg.word == changed.word)
                            .for_each(|arg| *arg = changed.clone());
                    }
                    let (call, text) = self.call(script, step, &launch, tolerated, line);
                    edits.replace(&call, text);
                    launches.push((span.start, launch));
                }
                Parsed::Inline(launch, text) => {
                    let copies =
                        if launch.replaced.is_empty() { place.copies.clone() } else { launch.ranks.clone() };
                    let place = Place { copies, srun: launch.srun.clone(), ..place };
                    let word = step.args.last().map_or(span.clone(), |arg| arg.word.clone());
                    let keeps_lines = script.text[word.clone()].lines().count() == text.split('\n').count();
                    let first_line = outer.first_line.filter(|_| keeps_lines).map(|_| line_at(word.start));
                    let inner = Outer { line, first_line, depth: outer.depth + 1, tolerated, place };
                    self.inline(script, step, &launch, &text, &inner, &mut edits);
                    if edits.covers(step.command.span.end - 1) {
                        self.check_exported(step, &unexported, line);
                    }
                }
                Parsed::Unsupported(message, fix) => {
                    self.max_ranks = self.max_ranks.max(Some((self.allocation.cards, line)));
                    self.notes.error("unsupported", line, message, fix);
                }
                Parsed::Other if step.name() == "hpurun" && launch::starts_ranks(step) => {
                    self.max_ranks = self.max_ranks.max(Some((self.allocation.cards, line)));
                    let program = &step.program()[0].word;
                    if &script.text[program.clone()] == "hpurun" {
                        edits.replace(program, r#""${HPURUN:-hpurun}""#.into());
                    }
                }
                Parsed::Other if step.calls_function && function_launches => {
                    if place.background {
                        self.take_cards(1, &place, line);
                    }
                    if tolerated {
                        let start = step.args[0].word.start;
                        edits.replace(&(start..start), "try_function ".into());
                    }
                    others.push(step);
                }
                Parsed::Other => others.push(step),
            }
        }

        let mut replaced = edits.spans();
        replaced.extend(dropped.iter().map(|(step, _)| step.statement.span.clone()));
        replaced.sort_by_key(|span| span.start);
        let mut added = edits.added();
        // A rank's own shell expands what is in single quotes.
        for arg in launches.iter().flat_map(|(_, launch)| &launch.rest) {
            added.extend([&arg.text, " "]);
        }
        let connected = self.connected == Some(true);
        let rendezvous =
            slurm_only::rendezvous(script, &steps, self.for_gaudi(), connected, &replaced, &added);
        dropped.extend(rendezvous.into_iter().map(|index| (&steps[index], Reason::Rendezvous)));
        for (step, reason) in &dropped {
            self.report(step, *reason, line_of(step), script);
            let span = pipelines.get(&step.statement.span.start).unwrap_or(&step.statement.span);
            edits.replace(span, no_op(script, span));
        }
        others.retain(|step| !edits.covers(step.statement.span.start));
        for step in others {
            self.keep(script, step, line_of(step), &mut edits);
        }
        for step in steps.iter().filter(|step| step.context.substituted) {
            self.substitution(step, line_of(step), &pipelines, script, &mut edits);
        }
        let direct =
            direct::find(script, &steps, &edits, launches, self.allocation).filter(|_| !self.needs_script);
        (edits.apply(&script.text), direct)
    }

    pub(super) fn for_gaudi(&self) -> bool {
        self.context.site.cards.device == CardDevice::Hpu
    }

    /// The span from the first launcher up to the program, and the call that replaces it.
    fn call(
        &mut self,
        script: &Script,
        step: &Step,
        launch: &Launch,
        tolerated: bool,
        line: usize,
    ) -> (Span, String) {
        let first = step.args.len() - launch.rest.len();
        // Arguments that come out of the same variable as the launcher have to be written out.
        let shared = first
            .checked_sub(1)
            .map_or(0, |last| launch.rest.iter().take_while(|arg| arg.word == step.args[last].word).count());
        self.check_repeated(script, &launch.rest[..shared], line);
        let mut words: Vec<String> = launch.variables.iter().map(Arg::as_assignment).collect();
        words.push(match step.command.literal(0) {
            Some("exec") => "last_launch".into(),
            _ if tolerated => "try_launch".into(),
            _ => "must_launch".into(),
        });
        words.push(launch.replaces());
        words.extend(launch.options(self.allocation));
        words.extend(launch.prefix.iter().map(|word| Arg::literal(word).source()));
        words.extend(launch.rest[..shared].iter().map(Arg::source));
        let timed = step.command.literal(0) == Some("time") && step.command.assignments.is_empty();
        let start = step.args[0].word.start;
        let (end, gap) = match first.checked_sub(1) {
            Some(last) => (step.args[last].word.end, ""),
            None => (start, " "),
        };
        (start..end, format!("{}{}{gap}", if timed { "time " } else { "" }, words.join(" ")))
    }

    /// Removes the containers and Python environments around a command that is no launch.
    pub(super) fn drop_wrappers(&mut self, step: &Step, line: usize, edits: &mut Edits) {
        let mut end = 0;
        for Wrapper { effect, name, words } in Wrapper::all(&step.args) {
            let start = end;
            end += words.len();
            if !matches!(effect, Effect::Environment | Effect::Container) {
                continue;
            }
            self.report_wrapper(effect, &name, line);
            // Other arguments that come out of the same variable have to be written out.
            let (first, last) = (&words[0].word, &words[words.len() - 1].word);
            let others = step.args[..start].iter().chain(&step.args[end..]);
            let shared = others.filter(|arg| arg.word == *first || arg.word == *last).map(Arg::source);
            edits.replace(&(first.start..last.end), Vec::from_iter(shared).join(" "));
        }
        let is_python = Call::of(&step.args).is_some_and(|call| call.tool == Tool::Python);
        if let Some(python) = step.program().first().filter(|program| is_python && program.text.contains('/'))
            && step.args.iter().filter(|arg| arg.word == python.word).count() == 1
        {
            self.report_wrapper(Effect::Environment, &python.text, line);
            edits.replace(&python.word, "python3".into());
        }
    }

    pub(super) fn keep(&mut self, script: &Script, step: &Step, line: usize, edits: &mut Edits) {
        self.check_kept(step, line);
        self.check_search_paths(step, line);
        self.check_paths(step, step.program(), line);
        self.check_exported_values(step, line);
        self.drop_wrappers(step, line, edits);
        for assignment in
            step.command.assignments.iter().filter(|assignment| assignment.name == "MASTER_ADDR")
        {
            let value = script.text[assignment.span.clone()].trim_end_matches(['"', '\'']);
            if self.allocation.pods == 1
                && ["localhost", "127.0.0.1"].iter().any(|host| value.ends_with(host))
            {
                continue;
            }
            self.needs_script = true;
            edits.replace(&assignment.span, "MASTER_ADDR=$(first_host)".into());
            self.notes.note("translated", line, "MASTER_ADDR becomes the host of rank 0", "nothing to do");
        }
        if self.allocation.pods > 1 {
            self.check_on_launcher(script, step, line);
        }
    }

    /// Slurm's and NVIDIA's commands inside `$(...)` are replaced, because their output is used.
    fn substitution(
        &mut self,
        step: &Step,
        line: usize,
        pipelines: &BTreeMap<usize, Span>,
        script: &Script,
        edits: &mut Edits,
    ) {
        let own = &step.statement.span;
        let whole = pipelines.get(&own.start).unwrap_or(own);
        let mentions = |part: &str| script.text[whole.clone()].contains(part);
        let counted = slurm_only::count(&script.text[whole.clone()], self.allocation);
        let (span, text) = match (slurm_only::reason(step), counted) {
            _ if edits.covers(own.start) => return,
            (Some(Reason::Query), _) if lists_hosts(step) => (own, "job_hosts".into()),
            (reason, Some(count)) if reason.is_some() || step.name().starts_with("python") => {
                (whole, format!("echo {count}"))
            }
            (None, _) if step.name() == "srun" && mentions("hostname") => (own, "first_host".into()),
            // Slurm runs the script on the host of rank 0, and an MPIJob does not.
            (None, _) if step.name() == "hostname" && self.allocation.pods > 1 => (own, "first_host".into()),
            (None, _) if step.name() != "srun" => {
                if launch::starts_ranks(step) && Call::of(&step.args).is_some() {
                    let message = format!("`{}` is not converted inside `$(...)`", step.name());
                    let fix = "run it as a separate command that writes to a file";
                    self.notes.warning("not-read", line, message, fix);
                }
                self.check_kept(step, line);
                self.drop_wrappers(step, line, edits);
                return;
            }
            _ => {
                let message = format!("`{}` is dropped, so its output is empty", step.name());
                self.notes.warning("dropped", line, message, "set the value in another way");
                return edits.replace(own, ":".into());
            }
        };
        self.translate(step, line, span, text, edits);
    }

    fn translate(&mut self, step: &Step, line: usize, span: &Span, text: String, edits: &mut Edits) {
        self.notes.note("translated", line, format!("`{}` becomes `{text}`", step.name()), "nothing to do");
        edits.replace(span, text);
    }
}

/// A comment where the statement has its lines to itself at the top level, and elsewhere a command that does nothing.
fn no_op(script: &Script, span: &Span) -> String {
    let top_level = script
        .statements
        .binary_search_by_key(&span.start, |statement| statement.span.start)
        .is_ok_and(|index| script.statements[index].span == *span);
    let after = script.text[span.end..].trim_start_matches([' ', '\t']);
    if top_level && after.starts_with(['\n', '#']) {
        format!("# dropped: {}", script.text[span.clone()].replace('\n', "\n# "))
    } else if after.starts_with('&') && after.lines().take(2).any(|line| line.contains("$!")) {
        // A monitor that the script stops later has to be there until then.
        "tail --pid=$$ -f /dev/null".into()
    } else {
        ":".into()
    }
}
