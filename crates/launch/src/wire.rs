//! The connection between the head and a supervisor: frames of a kind, a length and a body.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hpurun_core::engine::Event;
use hpurun_core::record::{CardUse, RankRecord};
use hpurun_core::{Error, Finding, Topology};
use hpurun_probe::{Message, Stack};
use nix::sys::socket::{setsockopt, sockopt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::rank::Place;
use crate::{Job, RankPlan};

/// Above the largest environment and command line that Linux allows, written as JSON.
const LARGEST_FRAME: u32 = 64 << 20;
const MESSAGE: u8 = 0;

/// One of a rank's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub token: String,
    pub topology: Topology,
    pub node: String,
    /// A port that is free on that node.
    pub free_port: u16,
    /// The network interface through which it has reached the head.
    pub interface: Option<String>,
}

/// From a supervisor to the head, after its [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Ready(Box<RankPlan>),
    Refused(Error),
    Event(Event),
    /// From the probe in the process that trains as this rank. A script may start several.
    Probe(u32, Message),
    Activity(Activity),
    /// The supervisor itself got this signal, as when its Pod is deleted.
    Signalled(i32),
    /// The last report. All output has been sent, and nothing of the rank is left running.
    Exited(Box<Exit>),
}

/// Sent at intervals while there is a stall limit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    /// How long nothing of the rank has moved.
    pub still_for: Duration,
    pub waits: Vec<Wait>,
}

/// Where the main thread of a training process is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    /// `None` for one of several processes, which have not told their ranks yet.
    pub rank: Option<u32>,
    pub pid: i32,
    /// The call in which it waits for other ranks.
    pub collective: Option<String>,
    pub stack: Stack,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exit {
    pub record: RankRecord,
    /// Seconds since 1970.
    pub at: f64,
    /// Whether the kernel killed a process of the container for memory while the rank ran.
    pub out_of_memory: bool,
    pub cards: Vec<CardUse>,
    pub findings: Vec<Finding>,
}

/// From the head to a supervisor. Closing the connection is the order to kill everything and leave.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Prepare(Box<Preparation>),
    Start(Streams),
    Signal(i32),
    /// The reader of this stream has left.
    Close(Stream),
    /// End the script, which has made the steps that were asked for.
    Finish,
    Kill,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Preparation {
    pub private: Delivery,
    pub place: Place,
    pub working_folder: OsString,
}

/// What may hold secrets. This connection is not encrypted, so it carries them only within one host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Private {
    pub job: Job,
    /// The head's variables, which sshd would not pass on.
    pub environment: Vec<(OsString, OsString)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Delivery {
    Enclosed(Box<Private>),
    /// An ssh session has put it in this file on the supervisor's host.
    File(PathBuf),
}

impl Delivery {
    pub fn open(self) -> io::Result<Private> {
        match self {
            Self::Enclosed(private) => Ok(*private),
            Self::File(path) => Ok(serde_json::from_slice(&fs_err::read(path)?)?),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Streams {
    /// Whether lines are tagged, and so should be sent whole.
    pub by_line: bool,
    /// Whether stdout and stderr end up in one place, and so must share a pipe to keep their order.
    pub merged: bool,
    /// For stdout and stderr, the size of the terminal that the child should see.
    pub terminals: [Option<(u16, u16)>; 2],
}

pub enum Frame<T> {
    Message(T),
    Output(Stream, Vec<u8>),
}

/// The sending half, which threads share.
#[derive(Clone, Debug)]
pub struct Sender(Arc<Mutex<TcpStream>>);

impl Sender {
    pub fn of(connection: &TcpStream) -> io::Result<Self> {
        connection.set_nodelay(true)?;
        // A node that loses power or its network closes nothing. These probes notice within half a minute.
        setsockopt(connection, sockopt::KeepAlive, &true)?;
        setsockopt(connection, sockopt::TcpKeepIdle, &5)?;
        setsockopt(connection, sockopt::TcpKeepInterval, &5)?;
        setsockopt(connection, sockopt::TcpKeepCount, &5)?;
        Ok(Self(Arc::new(Mutex::new(connection.try_clone()?))))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.frame(MESSAGE, &serde_json::to_vec(message)?)
    }

    /// Blocks while the head's own reader is slow, which in turn holds the child back.
    pub fn output(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        self.frame(stream as u8, bytes)
    }

    fn frame(&self, kind: u8, body: &[u8]) -> io::Result<()> {
        let frame = [&[kind][..], &(body.len() as u32).to_be_bytes(), body].concat();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(&frame)
    }

    pub fn disconnect(&self) {
        let _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).shutdown(std::net::Shutdown::Both);
    }
}

pub fn receive<T: DeserializeOwned>(connection: &mut impl Read) -> io::Result<Frame<T>> {
    let mut header = [0; 5];
    connection.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let length = u32::from_be_bytes(length);
    let mut body = Vec::with_capacity(length.min(1 << 17) as usize);
    if connection.take(length.min(LARGEST_FRAME).into()).read_to_end(&mut body)? != length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(match kind {
        MESSAGE => Frame::Message(serde_json::from_slice(&body)?),
        1 => Frame::Output(Stream::Stdout, body),
        _ => Frame::Output(Stream::Stderr, body),
    })
}
