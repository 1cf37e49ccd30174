//! Rewrites CUDA PyTorch code so that one script runs on Gaudi, CUDA and a CPU.
//!
//! A file is parsed, edited by [`rules`] and parsed again until no rule has more to do, so porting twice
//! equals porting once. Findings come from a separate look at that final text, so what a rule missed is
//! still reported. Nothing here runs the user's code.
//!
//! The modules form layers, and each uses only those before it:
//!
//! 1. Syntax: `parser`, `syntax`, `edit`.
//! 2. Analysis: `index`, `values`, `prelude`, `script`, `reach`.
//! 3. Output: `report`, `notebook`, `settings`, `template`, `changes`.
//! 4. Porting: `rules`, `passes`, `project`.

mod changes;
mod edit;
mod index;
mod notebook;
mod parser;
mod passes;
mod prelude;
mod project;
#[cfg(test)]
mod properties;
mod reach;
mod report;
mod rules;
mod script;
mod settings;
mod syntax;
mod template;
#[cfg(test)]
mod testing;
mod values;

pub use project::{ChangedFile, Port, Rewritten, port};
pub use report::Mode;
pub use rules::table as rule_table;
