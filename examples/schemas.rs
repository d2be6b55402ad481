//! Writes the folder for `jobctl preflight --registry schemas` from a Headgate worker's types.

use std::{fs, io};

use headgate::Task;
use schemars::{JsonSchema, schema_for};

use crate::tasks::{Recorded, Welcome, WelcomeV1, WelcomeV2};

fn write<T: JsonSchema>(kind: &str, version: u32) -> io::Result<()> {
    let file = format!("schemas/{}.v{version}.json", kind.replace('/', "%2F"));
    fs::write(file, serde_json::to_string_pretty(&schema_for!(T))?)
}

pub fn export() -> io::Result<()> {
    if fs::exists("schemas")? {
        fs::remove_dir_all("schemas")?; // a removed kind must lose its file
    }
    fs::create_dir("schemas")?;
    // One file for each version that `upcast` reads, from the type that it parses.
    write::<WelcomeV1>(Welcome::TYPE, 1)?;
    write::<WelcomeV2>(Welcome::TYPE, 2)?;
    write::<Welcome>(Welcome::TYPE, Welcome::VERSION)?;
    write::<Recorded>(Recorded::TYPE, Recorded::VERSION)
}
