//! From a struct of flags back to command-line arguments, with no code for any one flag.
//!
//! A flag that was not given is `None`, `false` or empty, and its default is applied where it is read. So the
//! arguments hold exactly what was given, and a variable in a Pod can still supply the rest.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Deref;
use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use hpurun_core::{Dataset, Device, EngineKind, Mode, Model, Scaling, Target};
use hpurun_job::{Array, Bytes, Cpus, Secret};
use hpurun_node::gaudi::{Generation, Release};

use crate::{DeviceChoice, LogFormat, ModeChoice};

/// The values of the flags that were given, by field name.
pub type Values = BTreeMap<&'static str, Vec<OsString>>;

/// The type of a field in a struct of flags.
pub trait Field {
    /// Adds this field's values.
    fn add_to(&self, values: &mut Values, name: &'static str);
}

/// Makes a struct a set of [`Flags`].
macro_rules! flags {
    ($(#[$attribute:meta])* pub struct $name:ident { $($(#[$about:meta])* pub $field:ident: $kind:ident $(<$inner:ty>)?),* $(,)? }) => {
        #[derive(Clone, Debug, Default, PartialEq, clap::Args)]
        $(#[$attribute])*
        #[command(about = None, long_about = None)]
        // A flattened field must have no doc comment, and each of the others is its own help text.
        pub struct $name { $($(#[$about])* pub $field: $kind $(<$inner>)?),* }

        impl $crate::flags::Field for $name {
            fn add_to(&self, _values: &mut $crate::flags::Values, _: &'static str) {
                $($crate::flags::Field::add_to(&self.$field, _values, stringify!($field));)*
            }
        }
    };
}
pub(crate) use flags;

/// A command, or a group of flags that several commands share.
pub trait Flags: Field + Args + FromArgMatches {
    /// The arguments that parse back to this value.
    fn to_args(&self) -> Vec<OsString> {
        let mut values = Values::new();
        self.add_to(&mut values, "");
        let (mut args, mut positionals) = (Vec::new(), Vec::new());
        for flag in Self::augment_args(Command::new("")).get_arguments() {
            match values.remove(flag.get_id().as_str()) {
                None => {}
                Some(given) if flag.is_positional() => positionals = positional_args(flag, given),
                Some(given) => args.extend(flag_args(flag, given)),
            }
        }
        [args, positionals].concat()
    }

    /// As [`Self::to_args`], for a record or a manifest.
    fn to_words(&self) -> Vec<String> {
        words(self.to_args())
    }

    /// Reads these flags alone, with their variables. The error is one sentence.
    fn parse(words: &[String]) -> Result<Self, String> {
        let grammar = Self::augment_args(Command::new("").no_binary_name(true).disable_help_flag(true));
        let parsed = grammar.try_get_matches_from(words).and_then(|matches| Self::from_arg_matches(&matches));
        parsed.map_err(|error| crate::cause(&error).lines().next().unwrap_or_default().to_owned())
    }
}

impl<T: Field + Args + FromArgMatches> Flags for T {}

pub(crate) fn words(args: Vec<OsString>) -> Vec<String> {
    args.iter().map(|arg| arg.to_string_lossy().into_owned()).collect()
}

fn flag_args(flag: &Arg, values: Vec<OsString>) -> Vec<OsString> {
    let long = flag.get_long().unwrap_or_default();
    let with_value = |value: OsString| OsString::from_iter([format!("--{long}=").into(), value]);
    match (flag.get_short(), flag.get_value_delimiter()) {
        _ if !flag.get_action().takes_values() => vec![format!("--{long}").into(); values.len()],
        (Some(short), _) => {
            values.into_iter().flat_map(|value| [format!("-{short}").into(), value]).collect()
        }
        (None, Some(delimiter)) => {
            vec![with_value(values.join(OsString::from(delimiter.to_string()).as_os_str()))]
        }
        (None, None) => values.into_iter().map(with_value).collect(),
    }
}

fn positional_args(flag: &Arg, values: Vec<OsString>) -> Vec<OsString> {
    // After a script's name, nothing is read as a flag.
    let exposed = if flag.is_trailing_var_arg_set() { &values[..1] } else { &values[..] };
    let needs_dashes = flag.is_last_set() || exposed.iter().any(|it| it.as_encoded_bytes().starts_with(b"-"));
    needs_dashes.then(|| "--".into()).into_iter().chain(values).collect()
}

/// Flags that a command hands on to the commands that it starts. They hold only what was on the command line: each
/// of those commands reads the variables itself, and may do so on another machine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Forwarded<T>(pub T);

impl<T> Deref for Forwarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Args> Args for Forwarded<T> {
    fn augment_args(command: Command) -> Command {
        T::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        T::augment_args_for_update(command)
    }
}

impl<T: Args> FromArgMatches for Forwarded<T> {
    fn from_arg_matches(matches: &ArgMatches) -> clap::error::Result<Self> {
        let mut given = matches.clone();
        for flag in T::augment_args(Command::new("")).get_arguments() {
            let id = flag.get_id().as_str();
            if matches.value_source(id) == Some(ValueSource::EnvVariable) {
                let _ = given.try_clear_id(id);
            }
        }
        T::from_arg_matches(&given).map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> clap::error::Result<()> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

impl<T: Field> Field for Forwarded<T> {
    fn add_to(&self, values: &mut Values, name: &'static str) {
        self.0.add_to(values, name);
    }
}

impl<T: Field> Field for Option<T> {
    fn add_to(&self, values: &mut Values, name: &'static str) {
        self.iter().for_each(|value| value.add_to(values, name));
    }
}

impl<T: Field> Field for Vec<T> {
    fn add_to(&self, values: &mut Values, name: &'static str) {
        self.iter().for_each(|value| value.add_to(values, name));
    }
}

/// A flag that counts how often it is given.
impl Field for u8 {
    fn add_to(&self, values: &mut Values, name: &'static str) {
        vec![OsString::new(); usize::from(*self)].add_to(values, name);
    }
}

impl Field for bool {
    fn add_to(&self, values: &mut Values, name: &'static str) {
        u8::from(*self).add_to(values, name);
    }
}

macro_rules! written_as {
    ($($($kind:ty),+ => |$value:ident| $text:expr;)+) => {$($(
        impl Field for $kind {
            fn add_to(&self, values: &mut Values, name: &'static str) {
                let $value = self;
                values.entry(name).or_default().push($text.into());
            }
        }
    )+)+};
}

written_as! {
    String, OsString, PathBuf => |text| text;
    u16, u32, u64, usize, f64, Release, Target, Array, Bytes, Cpus, Secret => |value| value.to_string();
    Duration => |time| humantime::format_duration(*time).to_string();
    (String, String) => |setting| format!("{}={}", setting.0, setting.1);
    Dataset, Device, DeviceChoice, EngineKind, Generation, LogFormat, Mode, ModeChoice, Model, Scaling,
    clap_complete::Shell => |choice| choice.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
}
