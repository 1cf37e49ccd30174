//! Embeds hpurun's own source, so that a job can build the engine for a user who has only the single file.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use walkdir::{DirEntry, WalkDir};

fn main() -> Result<(), Box<dyn Error>> {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..").canonicalize()?;
    let is_needed = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_extra = entry.file_type().is_dir() && ["tests", "__pycache__"].contains(&&*name);
        !(is_extra || name.starts_with('.'))
    };
    let mut files = String::new();
    for part in ["Cargo.toml", "Cargo.lock", "containers", "crates", "python"] {
        for entry in WalkDir::new(root.join(part)).sort_by_file_name().into_iter().filter_entry(is_needed) {
            let entry = entry?;
            // A new file comes with a change to one of these, which names it.
            if entry.file_type().is_file() {
                let (path, name) = (entry.path(), entry.path().strip_prefix(&root)?);
                println!("cargo::rerun-if-changed={}", path.display());
                writeln!(files, "({name:?}, include_bytes!({path:?})),")?;
            }
        }
    }
    let code = format!("static SOURCE: &[(&str, &[u8])] = &[\n{files}];\n");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("source.rs"), code)?)
}
