//! Paths that meant something on the old cluster.

use hpurun_shell::{Arg, Step, listed};

use super::Rewriter;
use crate::settings;

impl Rewriter<'_, '_> {
    /// The old cluster's folders are seldom this one's. Each is reported once.
    pub(super) fn check_paths(&mut self, step: &Step, args: &[Arg], line: usize) {
        // A value that only the run decides cannot be checked where it is used.
        let is_passed_on = |(name, value): &&(&str, Arg)| {
            step.command.declares
                || !args.is_empty()
                || self.exported.contains(*name)
                || value.known().is_none()
        };
        let values = Vec::from_iter(step.assigned.iter().filter(is_passed_on).map(|(_, value)| value));
        let args = args.iter().filter(|_| !listed("awk echo grep printf sed tr", step.name()));
        for arg in args.chain(values).chain(&step.redirected_to) {
            let value = arg.text.split_once('=').map_or(arg.text.as_str(), |(_, value)| value);
            let path = value.split([':', ' ']).next().unwrap_or_default();
            let top = path.strip_prefix('/').and_then(|path| path.split('/').next()).unwrap_or_default();
            let is_name = top.starts_with(char::is_alphabetic)
                && top.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
            let known = path.split('$').next().unwrap_or_default();
            // A variable may complete the path of a volume.
            let may_be_mounted =
                known != path && self.context.site.volumes.values().any(|it| it.path.starts_with(known));
            // On most clusters it is a shared disk that lasts.
            let is_old_scratch = top == "scratch" && self.names_scratch;
            let is_there = settings::is_reachable(known, self.context.site) && !is_old_scratch;
            if is_name && !may_be_mounted && !is_there && self.unmounted.insert(top.into()) {
                settings::check_mounted(path, line, self.context.site, self.notes);
            }
        }
    }

    /// The image finds its own programs and libraries through these.
    pub(super) fn check_search_paths(&mut self, step: &Step, line: usize) {
        for (name, value) in
            step.assigned.iter().filter(|(name, _)| ["PATH", "LD_LIBRARY_PATH"].contains(name))
        {
            if value.known().is_some() {
                let message =
                    format!("this replaces the image's {name}, which its MPI and card libraries need");
                let fix = format!("remove it, or end it with :${name}");
                self.notes.warning("not-translated", line, message, fix);
            }
        }
    }
}
