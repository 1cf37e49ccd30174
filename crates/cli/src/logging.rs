//! Messages and progress, which go to stderr: bars on a terminal, plain or JSON lines elsewhere.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};

use clap::ValueEnum;
use hpurun_core::{Error, secrets};
use indicatif::{MultiProgress, ProgressDrawTarget};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    /// Bars on a terminal, otherwise plain
    Auto,
    /// Progress bars
    Bars,
    /// One line a message
    Plain,
    /// One JSON object a line
    Json,
}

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

pub fn start(requested: LogFormat) {
    // mpirun gives each rank a terminal even when its own output is a pipe.
    let watched = io::stderr().is_terminal()
        && std::env::var_os("OMPI_COMM_WORLD_RANK").is_none()
        && std::env::var("TERM").is_ok_and(|term| term != "dumb");
    let format = *FORMAT.get_or_init(|| match requested {
        LogFormat::Auto | LogFormat::Bars if watched => LogFormat::Bars,
        LogFormat::Json => LogFormat::Json,
        _ => LogFormat::Plain,
    });
    let subscriber = tracing_subscriber::fmt().log_internal_errors(false).with_writer(|| AboveBars);
    match format {
        LogFormat::Json => subscriber.json().flatten_event(true).with_target(false).init(),
        _ => subscriber.event_format(PlainLine).init(),
    }
}

/// Shows an error with its fix.
pub fn report(error: &Error) {
    tracing::error!(fix = error.fix, "{}", error.message);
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

/// Shows an event's message and its `fix`. Other fields repeat the message for readers of JSON.
struct PlainLine;

impl<S, N> FormatEvent<S, N> for PlainLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut fields = ShownFields::default();
        event.record(&mut fields);
        let label = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ => "hpurun",
        };
        writeln!(line, "{label}: {}", fields.message)?;
        fields.fix.map_or(Ok(()), |fix| writeln!(line, "  fix: {fix}"))
    }
}

#[derive(Default)]
struct ShownFields {
    message: String,
    fix: Option<String>,
}

impl tracing::field::Visit for ShownFields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            "fix" => self.fix = Some(format!("{value:?}")),
            _ => {}
        }
    }
}
