//! The head's end of the connections: a thread for each, which keeps the rank's log and passes the rest on.

use std::io::{self, BufReader, Read};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use hpurun_core::{Result, secrets};

use super::Notice;
use super::console::Console;
use super::rank_log::RankLog;
use crate::diagnosis::LogEnd;
use crate::folder::{LogFile, RunFolder};
use crate::wire::{self, Frame, Hello, Report, Sender};

const HELLO_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_HELLO: u64 = 4096;

#[derive(Clone)]
pub struct SupervisorServer {
    pub token: String,
    pub folder: Arc<RunFolder>,
    pub console: Arc<Console>,
    pub notify: mpsc::Sender<Notice>,
}

impl SupervisorServer {
    /// Accepts supervisors, and turns callers without the token away.
    pub fn listen(self, address: IpAddr) -> Result<SocketAddr> {
        let listener = TcpListener::bind((address, 0))?;
        let address = listener.local_addr()?;
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let server = self.clone();
                thread::spawn(move || server.serve(&connection));
            }
        });
        Ok(address)
    }

    fn serve(self, mut connection: &TcpStream) -> io::Result<()> {
        connection.set_read_timeout(Some(HELLO_TIMEOUT))?;
        let hello = match wire::receive::<Hello>(&mut Read::by_ref(&mut connection).take(LONGEST_HELLO))? {
            Frame::Message(hello) if hello.token == self.token => hello,
            _ => return Ok(()),
        };
        connection.set_read_timeout(None)?;
        let rank = hello.topology.rank;
        let _ = self.notify.send(Notice::Hello(hello, Sender::of(connection)?));

        let file = LogFile::new(self.folder.log_path(&format!("rank-{rank}.log")));
        let mut log = RankLog::new(file, secrets::known());
        let mut reader = BufReader::new(connection);
        while let Ok(frame) = wire::receive(&mut reader) {
            let notice = match frame {
                Frame::Message(report @ Report::Exited(_)) => Notice::Report(rank, report, log.finish()),
                Frame::Message(report) => Notice::Report(rank, report, LogEnd::default()),
                Frame::Output(stream, bytes) => {
                    log.append(stream, &bytes);
                    let Err(error) = self.console.write(rank, stream, &bytes) else { continue };
                    Notice::OutputFailed(stream, error)
                }
            };
            let _ = self.notify.send(notice);
        }
        let _ = self.notify.send(Notice::Disconnected(rank, log.finish()));
        Ok(())
    }
}
