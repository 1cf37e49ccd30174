use hpurun_core::Topology;

/// The ranks of a run, talking host to host: exactly, and without waiting for any device.
pub trait Group {
    fn topology(&self) -> Topology;

    /// Replaces each value with its sum over the ranks. Whole numbers up to 2^53 stay exact.
    fn sum(&self, values: &mut [f64]);

    /// Gives every rank the bytes that rank 0 passes.
    fn broadcast(&self, bytes: Vec<u8>) -> Vec<u8>;
}

pub struct Alone;

impl Group for Alone {
    fn topology(&self) -> Topology {
        Topology::ALONE
    }

    fn sum(&self, _: &mut [f64]) {}

    fn broadcast(&self, bytes: Vec<u8>) -> Vec<u8> {
        bytes
    }
}
