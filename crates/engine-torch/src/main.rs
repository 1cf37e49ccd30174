//! `hpurun-torch`: a training rank that embeds PyTorch and the Habana bridge.

mod code;
mod engine;
mod interpreter;

use std::process::ExitCode;

use hpurun_core::engine::{Assignment, Finished};
use hpurun_core::{Device, Error, Result};
use hpurun_engine_runtime::{Ranks, keeping_signal_handlers};
use hpurun_train::{Group, Session};

use crate::engine::TorchEngine;

fn main() -> ExitCode {
    hpurun_engine_runtime::main(Some(interpreter::version()), code::listings, train)
}

fn train(job: &Assignment, ranks: &Ranks, session: Session<'_>) -> Result<Finished> {
    export_topology(job, ranks)?;
    let python = job.python.as_deref().ok_or_else(|| Error::failed("the engine was given no Python"))?;
    interpreter::embed(python, ranks.topology().world_size == 1, |py| {
        ranks.wait_inside(interpreter::without_python);
        let mut engine = keeping_signal_handlers(|| TorchEngine::start(py, job, ranks.topology()))?;
        let finished = session.run(&mut engine)?;
        engine.close()?;
        Ok(finished)
    })
}

/// The Habana bridge reads these at import, from the copy of the environment that Python takes as it starts.
#[expect(unsafe_code)]
fn export_topology(job: &Assignment, ranks: &Ranks) -> Result<()> {
    let topology = ranks.topology();
    if topology.world_size == 1 {
        return Ok(());
    }
    let (address, port) = ranks.rendezvous(job)?;
    let mut variables = vec![("MASTER_ADDR", address), ("MASTER_PORT", port)];
    variables.extend(topology.variables().map(|(name, value)| (name, value.to_string())));
    if job.device == Device::Hpu {
        variables.push(("ID", topology.rank.to_string()));
    }
    for (name, value) in variables {
        // SAFETY: the only other threads are MPI's, which read the environment only while MPI starts.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(())
}
