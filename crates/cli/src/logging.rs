//! Messages and progress, which go to stderr: bars on a terminal, plain or JSON lines elsewhere.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};

use hpurun_core::{Finding, Severity, secrets};
use hpurun_request::{LogFormat, LoggingFlags};
use indicatif::{MultiProgress, ProgressDrawTarget};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// The target of the ranks' own output, which no log level hides.
pub const ALWAYS: &str = "ranks";

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Every bar is added here, so that messages can be printed above them.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(|| {
    MultiProgress::with_draw_target(match format() {
        LogFormat::Bars => ProgressDrawTarget::stderr(),
        _ => ProgressDrawTarget::hidden(),
    })
});

/// The format in use, never `Auto`.
pub fn format() -> LogFormat {
    FORMAT.get().copied().unwrap_or(LogFormat::Plain)
}

pub fn start(flags: &LoggingFlags) {
    // mpirun gives each rank a terminal even when its own output is a pipe.
    let watched = io::stderr().is_terminal()
        && std::env::var_os("OMPI_COMM_WORLD_RANK").is_none()
        && std::env::var("TERM").is_ok_and(|term| term != "dumb");
    let format = *FORMAT.get_or_init(|| match flags.log_format {
        None | Some(LogFormat::Auto | LogFormat::Bars) if watched && !flags.quiet => LogFormat::Bars,
        Some(LogFormat::Json) => LogFormat::Json,
        _ => LogFormat::Plain,
    });
    let layer = tracing_subscriber::fmt::layer().log_internal_errors(false).with_writer(|| AboveBars);
    let layer = match format {
        LogFormat::Json => layer.json().flatten_event(true).with_target(false).boxed(),
        _ => layer.event_format(PlainLine).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(levels(flags)).init();
}

/// The level that the flags ask for, changed by whatever `RUST_LOG` names.
fn levels(flags: &LoggingFlags) -> Targets {
    let level = match flags.verbose {
        _ if flags.quiet => Level::WARN,
        0 => Level::INFO,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let named = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty());
    let named: Targets = named.and_then(|text| text.parse().ok()).unwrap_or_default();
    // A failure is always explained.
    let default = named.default_level().unwrap_or(level.into()).max(Level::ERROR.into());
    named.with_default(default).with_target(ALWAYS, Level::INFO)
}

/// Gets each message whole.
struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let message = String::from_utf8_lossy(bytes);
        BARS.suspend(|| io::stderr().write_all(secrets::mask(&message).as_bytes())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shows an event's message and its `fix`, or a whole finding. Other fields repeat the message for readers of JSON.
struct PlainLine;

impl<S, N> FormatEvent<S, N> for PlainLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut fields = ShownFields::default();
        event.record(&mut fields);
        let ShownFields { message, fix, rule, file, line: number } = fields;
        let (label, severity) = match *event.metadata().level() {
            Level::ERROR => ("error", Severity::Error),
            Level::WARN => ("warning", Severity::Warning),
            Level::INFO => ("hpurun", Severity::Note),
            _ => ("debug", Severity::Note),
        };
        if let Some(rule) = rule {
            let finding =
                Finding { rule, severity, message, fix: fix.unwrap_or_default(), file, line: number };
            return writeln!(line, "hpurun: {finding}");
        }
        writeln!(line, "{label}: {message}")?;
        fix.map_or(Ok(()), |fix| writeln!(line, "  fix: {fix}"))
    }
}

#[derive(Default)]
struct ShownFields {
    message: String,
    fix: Option<String>,
    rule: Option<String>,
    file: Option<String>,
    line: Option<usize>,
}

impl tracing::field::Visit for ShownFields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        match field.name() {
            "message" => self.message = text,
            "fix" => self.fix = Some(text),
            "rule" => self.rule = Some(text),
            "file" => self.file = Some(text),
            "line" => self.line = text.parse().ok(),
            _ => {}
        }
    }
}
