//! `hpurun-tch`: a training rank on libtorch, with no Python in the process.

mod autograd;
mod code;
mod cuda;
mod engine;
mod exchange;
mod fused;
mod store;
mod torch_file;

use std::process::ExitCode;

use crate::engine::TchEngine;

/// The result of calls into libtorch.
type Torch<T> = Result<T, tch::TchError>;

fn main() -> ExitCode {
    hpurun_engine_runtime::main(None, code::listings, |job, ranks, session| {
        session.run(&mut TchEngine::start(job, ranks)?)
    })
}
