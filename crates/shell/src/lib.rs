//! Reads shell scripts without running them.
//!
//! [`Script::parse`] gives the syntax, [`Script::steps`] each simple command with its variables filled in as
//! far as the text determines them, and [`Call::of`] what a launcher such as mpirun is asked to do. Values that are
//! known only at run time are marked as unknown.

mod call;
mod expand;
mod parse;
mod steps;
mod syntax;
mod words;

pub use call::{Call, Flag, Tool, without_wrappers};
pub use expand::{Arg, Piece, Variables};
pub use parse::{MAX_BYTES, MAX_DEPTH, ParseError};
pub use steps::{Context, Step, names_in};
pub use syntax::{
    Arithmetic, Assignment, Command, Join, Kind, Part, Script, Span, Statement, Use, Word, in_spans,
};
