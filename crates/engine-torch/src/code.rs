//! The parts of the Python package that `hpurun compare` shows.

use hpurun_core::Device;
use hpurun_engine_runtime::code::{Listing, Source, Topic};
use hpurun_engine_runtime::source;

const TRAINER: Source = source!("python/hpurun_bridge/trainer.py");
const BASE: Source = source!("python/hpurun_bridge/devices/base.py");
const CPU: Source = source!("python/hpurun_bridge/devices/cpu.py");
const CUDA: Source = source!("python/hpurun_bridge/devices/cuda.py");
const HPU: Source = source!("python/hpurun_bridge/devices/hpu.py");

pub fn listings() -> Vec<Listing> {
    let hpu_set_up = &["import habana", "from habana_frameworks.torch import", "def __init__(", "def model("];
    vec![
        listing(Device::Cpu, CPU, &["device =", "def model("], BASE),
        listing(Device::Cuda, CUDA, &["def __init__(", "def model("], BASE),
        listing(Device::Hpu, HPU, hpu_set_up, HPU),
    ]
}

fn listing(device: Device, adapter: Source, set_up: &'static [&'static str], end_graph: Source) -> Listing {
    Listing {
        device,
        pieces: vec![
            (Topic::SetUp, adapter, set_up),
            (Topic::ProcessGroup, TRAINER, &["dist.init_process_group("]),
            (Topic::ProcessGroup, adapter, &["backend =", "def distribute("]),
            (Topic::Step, TRAINER, &["def step(", "def backward("]),
            (Topic::Step, adapter, &["def upload(", "def synchronize("]),
            (Topic::Step, end_graph, &["def end_graph("]),
            (Topic::Autocast, adapter, &["def autocast("]),
        ],
        variables: &[
            ("RANK", "this rank's number, on several ranks"),
            ("WORLD_SIZE", "the number of ranks"),
            ("LOCAL_RANK", "its number on its node"),
            ("MASTER_ADDR", "rank 0's host"),
            ("MASTER_PORT", "a free port there"),
        ],
    }
}

#[test]
fn every_device_has_every_topic_and_every_definition_is_found() {
    for listing in listings() {
        assert_eq!(listing.missing(), [""; 0], "{}", listing.device);
    }
}
