//! The parts of this engine that `hpurun compare` shows.

use hpurun_core::Device;
use hpurun_engine_runtime::code::{Listing, Source, Topic};
use hpurun_engine_runtime::source;

const ENGINE: Source = source!("crates/engine-tch/src/engine.rs");
const CUDA: Source = source!("crates/engine-tch/src/cuda.rs");
const AUTOGRAD: Source = source!("crates/engine-tch/src/autograd.rs");
const FUSED: Source = source!("crates/engine-tch/src/fused.rs");

pub fn listings() -> Vec<Listing> {
    let listing = |device, own_piece| Listing {
        device,
        pieces: vec![
            (Topic::SetUp, ENGINE, &["pub fn start("]),
            (Topic::ProcessGroup, ENGINE, &["fn average_gradients("]),
            (Topic::Step, ENGINE, &["fn step("]),
            (Topic::Autocast, AUTOGRAD, &["fn cast("]),
            own_piece,
            (Topic::Step, AUTOGRAD, &["pub fn backward_with("]),
        ],
        variables: &[],
    };
    vec![
        // `start` shows which of the two backward passes runs.
        listing(Device::Cpu, (Topic::Step, FUSED, &["fn backward("])),
        listing(Device::Cuda, (Topic::SetUp, CUDA, &["pub fn device("])),
    ]
}

#[test]
fn every_device_has_every_topic_and_every_definition_is_found() {
    for listing in listings() {
        assert_eq!(listing.missing(), [""; 0], "{}", listing.device);
    }
}
