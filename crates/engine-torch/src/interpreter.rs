//! Starting and ending the embedded Python.

#![expect(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hpurun_core::{Error, Result};
use include_dir::{Dir, include_dir};
use pyo3::ffi;
use pyo3::prelude::*;

static BRIDGE: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../python/hpurun_bridge");

/// The version of the linked libpython, such as "3.10".
pub fn version() -> String {
    // SAFETY: this may be called before Python starts, and returns a static string.
    let full = unsafe { CStr::from_ptr(ffi::Py_GetVersion()) }.to_string_lossy();
    full.split('.').take(2).collect::<Vec<_>>().join(".")
}

/// Runs `work` in an interpreter that takes itself for `python`, then runs Python's exit hooks, in which the
/// Habana bridge releases its card. Those hooks wait for the other ranks, so only a rank that `is_alone` runs
/// them after an error.
pub fn embed<T>(python: &Path, is_alone: bool, work: impl FnOnce(Python<'_>) -> Result<T>) -> Result<T> {
    start(python)?;
    let outcome = Python::attach(|py| {
        install_bridge(py).map_err(|error| explain(py, &error))?;
        work(py)
    });
    if outcome.is_ok() || is_alone {
        // SAFETY: this thread started Python and still holds it, and `work` could keep no Python object.
        unsafe { ffi::Py_FinalizeEx() };
    }
    outcome
}

/// Lets Python's other threads run during a wait for other ranks, which may be waiting for those threads.
/// Only for use inside [`embed`], and with a `wait` that does not touch Python.
pub fn without_python(wait: &mut dyn FnMut()) {
    // SAFETY: inside `embed` this thread holds Python, and it has it back before any Python object is used.
    unsafe {
        let thread = ffi::PyEval_SaveThread();
        wait();
        ffi::PyEval_RestoreThread(thread);
    }
}

/// With the interpreter's own name, Python finds that virtual environment, and `sys.executable` is a real Python.
fn start(python: &Path) -> Result<()> {
    let name =
        CString::new(python.as_os_str().as_bytes()).map_err(|error| Error::usage(error.to_string()))?;
    let mut config = MaybeUninit::<ffi::PyConfig>::uninit();
    let config = config.as_mut_ptr();
    // SAFETY: `config` is initialised by the first call and used by nothing after the last.
    unsafe {
        ffi::PyConfig_InitPythonConfig(config);
        (*config).install_signal_handlers = 0;
        (*config).parse_argv = 0;
        let mut status = ffi::PyConfig_SetBytesString(config, &raw mut (*config).program_name, name.as_ptr());
        if ffi::PyStatus_Exception(status) == 0 {
            status = ffi::Py_InitializeFromConfig(config);
        }
        ffi::PyConfig_Clear(config);
        if ffi::PyStatus_Exception(status) != 0 {
            return Err(Error::failed(format!("Python could not start as {}", python.display()))
                .fix("unset PYTHONHOME, or choose another interpreter with --python PATH"));
        }
    }
    Ok(())
}

/// Makes the embedded `hpurun_bridge` package importable.
fn install_bridge(py: Python<'_>) -> PyResult<()> {
    let mut sources = HashMap::new();
    let mut folders = vec![&BRIDGE];
    while let Some(folder) = folders.pop() {
        folders.extend(folder.dirs());
        for file in folder.files().filter(|file| file.path().extension().is_some_and(|kind| kind == "py")) {
            sources.insert(
                format!("hpurun_bridge/{}", file.path().display()),
                file.contents_utf8().unwrap_or_default(),
            );
        }
    }
    let importer = CString::new(sources["hpurun_bridge/importer.py"])?;
    let importer = PyModule::from_code(py, &importer, c"<hpurun importer>", c"_hpurun_importer")?;
    importer.call_method1("install", (sources,)).map(drop)
}

/// The bridge raises `UsageError(message, fix)` for what the user can fix. Anything else gets its traceback.
pub fn explain(py: Python<'_>, error: &PyErr) -> Error {
    let is_usage_error = error.get_type(py).name().is_ok_and(|name| name == "UsageError");
    match error.value(py).getattr("args").and_then(|args| args.extract::<(String, String)>()) {
        Ok((message, fix)) if is_usage_error => Error::usage(message).fix(fix),
        _ => {
            // Python's own printer cannot show lines of the embedded sources.
            let parts = (error.get_type(py), error.value(py), error.traceback(py));
            let _ = py.import("traceback").and_then(|module| module.call_method1("print_exception", parts));
            Error::failed(error.to_string().lines().next().unwrap_or_default())
        }
    }
}
