//! Reads shell scripts without running them.
//!
//! [`Script::parse`] gives the syntax, [`Script::steps`] each simple command with its variables filled in as
//! far as the text determines them, and [`Call::of`] what a launcher such as mpirun is asked to do. Values that are
//! known only at run time are marked as unknown.

mod arg;
mod call;
mod expand;
mod here_scripts;
mod parse;
mod slips;
mod steps;
mod syntax;
mod words;
mod wrappers;

pub use arg::{Arg, Piece};
pub use call::{Call, Flag, Tool, listed};
pub use expand::Variables;
pub use here_scripts::with_here_scripts_quoted;
pub use parse::{MAX_BYTES, MAX_DEPTH, ParseError};
pub use slips::Slip;
pub use steps::{Context, Step, names_in};
pub use syntax::{
    Arithmetic, Assignment, Command, Join, Kind, Part, Script, Span, Statement, Use, Word, in_spans,
};
pub use wrappers::{
    Effect, PACKAGE_MANAGERS, Wrapper, activates_environment, behind_unknown, is_inert, starts_elsewhere,
    without_wrappers,
};
