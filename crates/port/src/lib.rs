//! Rewrites CUDA PyTorch code so that one script runs on Gaudi, CUDA and a CPU.
//!
//! A file is parsed, edited by [`rules`] and parsed again until no rule has more to do, so porting twice
//! equals porting once. Findings come from a separate look at that final text, so what a rule missed is
//! still reported. Nothing here runs the user's code.
//!
//! The modules form layers, and each uses only those before it:
//!
//! 1. Syntax: `parser`, `syntax`, `edit`.
//! 2. Analysis: `index`, `values`, `prelude`, `script`, `reach`, `flow`.
//! 3. The project around the code: `frameworks`, `inputs`, `markers`, `requirements`.
//! 4. Output: `report`, `notebook`, `settings`, `template`, `changes`.
//! 5. Porting: `rules`, `passes`, `surroundings`, `project`, `packages`.

mod brackets;
mod changes;
mod edit;
mod flow;
mod frameworks;
mod index;
mod inputs;
mod markers;
mod notebook;
mod packages;
mod parser;
mod passes;
mod prelude;
mod project;
#[cfg(test)]
mod properties;
mod reach;
mod report;
mod requirements;
mod rules;
mod script;
mod settings;
mod surroundings;
mod syntax;
mod template;
#[cfg(test)]
mod testing;
mod values;

pub use packages::Packages;
pub use project::{ChangedFile, Port, Rewritten, Write, port};
pub use report::{Generation, Mode};
pub use requirements::Requirement;
pub use rules::table as rule_table;
