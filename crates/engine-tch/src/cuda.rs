//! Finding a GPU.

use hpurun_core::engine::LIBTORCH_VERSION;
use hpurun_core::{Error, Result};
use tch::{Cuda, Device};

/// The GPU of the node's rank `local_rank`.
pub fn device(local_rank: u32) -> Result<Device> {
    load_backend()?;
    let gpus = Cuda::device_count();
    if gpus == 0 {
        return Err(Error::usage(format!("libtorch {LIBTORCH_VERSION} finds no usable CUDA device"))
            .fix("check nvidia-smi; to train on the CPU, pass --device cpu"));
    }
    Cuda::cudnn_set_benchmark(true);
    // A launcher may show each rank only its own GPU.
    Ok(Device::Cuda(if gpus > 1 { local_rank as usize } else { 0 }))
}

/// The backend registers itself as it loads. It is not linked, which spares a run on the CPU its time and memory.
#[expect(unsafe_code)]
fn load_backend() -> Result<()> {
    // SAFETY: the name is a C string, and `dlerror` has one to give after `dlopen` fails.
    let reason = unsafe {
        if !libc::dlopen(c"libtorch_cuda.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL).is_null() {
            return Ok(());
        }
        std::ffi::CStr::from_ptr(libc::dlerror()).to_string_lossy()
    };
    Err(Error::usage(format!("libtorch {LIBTORCH_VERSION} has no usable CUDA backend: {reason}"))
        .fix("install a CUDA build of torch; to train on the CPU, pass --device cpu"))
}
