//! A small application on Headgate's published crates, for jobctl's tests and benchmarks.
//!
//!     decode [FLAGS]               jobctl's `exec:` decoder
//!     schemas                      writes the folder `schemas`, with examples/schemas.rs
//!     work URL NAMESPACE [FLAGS]   a worker, until its input closes; prints each job that it runs
//!     retry URL NAMESPACE          Headgate's own retry, once for each id on standard input
//!     release URL NAMESPACE        its quarantine release, once for each fingerprint
//!     serve URL NAMESPACE          answers the JSON lines of `requests::Request`
//!
//! On Postgres, an empty NAMESPACE leaves the schema to the search path. The FLAGS are
//! --without-v1 (no upcaster for version 1), --without-key (no decryption), --crash (each
//! handler kills the worker) and --one-at-a-time. With SHOP_CHANGE set, `schemas` and `work` have
//! the jobs of that release in changes.rs.

mod changes;
mod requests;
#[path = "../../../examples/schemas.rs"]
mod schemas;
mod tasks;

use std::{io::stdin, sync::Arc, time::Duration};

use headgate::{BackoffConfig, Worker, WorkerConfig};
use headgate_core::Inspect;
use headgate_postgres::{PgStore, PgStoreOptions};
use headgate_redis::{RedisStore, RedisStoreOptions};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn flag(name: &str) -> bool {
    std::env::args().any(|argument| argument == name)
}

fn release() -> Result<Option<changes::Release>> {
    std::env::var("SHOP_CHANGE").ok().map(|change| changes::Release::with(&change)).transpose()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.as_slice() {
        [command, ..] if command == "decode" => tasks::decode(),
        [command] if command == "schemas" => match release()? {
            Some(release) => release.export(),
            None => Ok(schemas::export()?),
        },
        [command, url, namespace, ..] if url.starts_with("postgres") => {
            run(postgres(url, namespace)?, command, url, namespace).await
        }
        [command, url, namespace, ..] => {
            run(redis(url, namespace).await?, command, url, namespace).await
        }
        _ => {
            Err("usage: headgate-app decode | (work | retry | release | serve) URL NAMESPACE"
                .into())
        }
    }
}

// With a crash limit of 1, no test has to sit through a backoff.
fn postgres(url: &str, schema: &str) -> Result<PgStore> {
    let options = PgStoreOptions { crash_limit: 1, ..Default::default() };
    Ok(match schema {
        "" => PgStore::connect_with_options(url, 4, options)?,
        _ => PgStore::connect_in_schema_with_options(url, 4, options, schema)?,
    })
}

async fn redis(url: &str, prefix: &str) -> Result<RedisStore> {
    if prefix.contains('{') {
        return Ok(RedisStore::connect_cluster(vec![url.into()], prefix).await?);
    }
    let client = redis::Client::open(url)?;
    let connection = client.get_connection_manager().await?;
    let options = RedisStoreOptions { crash_limit: 1, ..Default::default() };
    Ok(RedisStore::with_options(connection, prefix, options).with_wake(client))
}

async fn run<S: Inspect>(store: S, command: &str, url: &str, namespace: &str) -> Result<()> {
    if command == "work" {
        return work(store).await;
    }
    for line in stdin().lines() {
        let line = line?;
        match command {
            "retry" => store.operator_retry(&line).await?,
            "release" => drop(store.quarantine_release(&line).await?),
            "serve" => println!("{}", requests::answer(&store, url, namespace, &line).await),
            _ => return Err(format!("unknown command {command}").into()),
        }
    }
    Ok(())
}

async fn work<S: Inspect>(store: S) -> Result<()> {
    let config = WorkerConfig {
        queues: vec!["default".into(), "mail".into()],
        capacity: if flag("--crash") || flag("--one-at-a-time") { 1 } else { 16 },
        lease: Duration::from_millis(if flag("--crash") { 500 } else { 60_000 }),
        poll: BackoffConfig { ceiling: Duration::from_millis(100), ..Default::default() },
        duty_interval: Duration::from_millis(100),
        ..Default::default()
    };
    let registry = match release()? {
        Some(release) => release.registry,
        None => tasks::registry()?,
    };
    let (worker, handle) = Worker::new(Arc::new(store), registry, config);
    std::thread::spawn(move || {
        stdin().lines().for_each(drop);
        handle.shutdown();
    });
    Ok(worker.run().await?)
}
