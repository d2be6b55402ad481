//! What the harness asks of Headgate's own store code.

use std::{collections::HashSet, time::Duration};

use headgate::{AdmitRequest, Envelope, LeaseRef, Outcome, fingerprint};
use headgate_core::{Inspect, MissedPolicy, Schedule};
use headgate_crypto::encrypt_envelope;
use headgate_migrate::{Direction, MigrateOptions, migrate_postgres, migrate_postgres_in_schema};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Result, tasks::keyring};

const BATCH: usize = 1000;

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
enum Request {
    Migrate { version: Option<u32> },
    Enqueue { jobs: Vec<NewJob> },
    Take(Take),
    Promote,
    Sweep,
    Schedule { id: String, kind: String, payload: String, paused: bool },
    Retry { id: String },
    Release { fingerprint: String },
    Delete { id: String },
    AddQueue { queue: String },
    PauseQueue { queue: String },
    DeleteQueue { queue: String },
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct NewJob {
    id: String,
    kind: String,
    version: u32,
    payload: Payload,
    fingerprint: Option<String>,
    queue: String,
    partition_key: String,
    sticky_worker: String,
    max_attempts: u32,
    scheduled_at_ms: i64,
    deadline_ms: i64,
    retention_ms: i64,
    unique_key: Option<String>,
    unique_window_ms: i64,
    tags: Vec<String>,
    pending: bool,
    encrypted: bool,
}

#[derive(Default, Deserialize)]
#[serde(untagged)]
enum Payload {
    #[default]
    Empty,
    Text(String),
    Bytes(Vec<u8>),
}

/// Claim every job that is due. Those in `only`, or else all, get the outcome, and the others are
/// given back. Beside Headgate's own outcomes, "hold" keeps the lease and "crash" loses it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Take {
    queues: Vec<String>,
    worker: String,
    only: Option<HashSet<String>>,
    outcome: String,
    error: Option<String>,
    delay_ms: Option<i64>,
    lease_ms: Option<u64>,
}

pub async fn answer(store: &impl Inspect, url: &str, namespace: &str, line: &str) -> Value {
    match perform(store, url, namespace, line).await {
        Ok(value) => json!({"ok": value}),
        Err(error) => json!({"error": format!("{error:?}")}),
    }
}

async fn perform(store: &impl Inspect, url: &str, namespace: &str, line: &str) -> Result<Value> {
    match serde_json::from_str(line)? {
        Request::Migrate { version } => migrate(url, namespace, version).await?,
        Request::Enqueue { jobs } => {
            let envelopes = jobs.into_iter().map(envelope).collect::<Result<Vec<_>>>()?;
            for batch in envelopes.chunks(BATCH) {
                store.enqueue(batch).await?;
            }
        }
        Request::Take(request) => return take(store, request).await,
        Request::Promote => drop(store.promote_due(10_000).await?),
        Request::Sweep => drop(store.quarantine_sweep(10_000).await?),
        Request::Schedule { id, kind, payload, paused } => {
            let schedule = Schedule {
                id,
                kind,
                payload: payload.into(),
                queue: "default".into(),
                partition_key: String::new(),
                rate_class: String::new(),
                priority: 0,
                max_attempts: 25,
                retention_ms: 0,
                spec: "@every:3600000".into(),
                next_run_ms: 4_102_444_800_000,
                last_enqueued_ms: None,
                on_missed: MissedPolicy::Skip,
                backfill_limit: 0,
                paused,
            };
            store.upsert_schedule(&schedule).await?
        }
        Request::Retry { id } => store.operator_retry(&id).await?,
        Request::Release { fingerprint } => drop(store.quarantine_release(&fingerprint).await?),
        Request::Delete { id } => store.delete_job(&id).await?,
        Request::AddQueue { queue } => store.set_enqueue_limit(&queue, None).await?,
        Request::PauseQueue { queue } => store.set_queue_paused(&queue, true).await?,
        Request::DeleteQueue { queue } => drop(store.delete_queue(&queue, false).await?),
    }
    Ok(Value::Null)
}

async fn migrate(url: &str, schema: &str, version: Option<u32>) -> Result<()> {
    let (mut client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    let options = MigrateOptions { target_version: version, ..Default::default() };
    match schema {
        "" => migrate_postgres(&mut client, Direction::Up, options).await?,
        _ => migrate_postgres_in_schema(&mut client, schema, Direction::Up, options).await?,
    };
    Ok(())
}

fn envelope(job: NewJob) -> Result<Envelope> {
    let payload = match job.payload {
        Payload::Empty => Vec::new(),
        Payload::Text(text) => text.into(),
        Payload::Bytes(bytes) => bytes,
    };
    let envelope = Envelope {
        fingerprint: job.fingerprint.unwrap_or_else(|| fingerprint(&job.kind, &payload)),
        id: job.id,
        kind: job.kind,
        schema_version: job.version,
        payload,
        queue: job.queue,
        partition_key: job.partition_key,
        sticky_worker: job.sticky_worker,
        max_attempts: job.max_attempts,
        scheduled_at_ms: job.scheduled_at_ms,
        deadline_ms: job.deadline_ms,
        retention_ms: job.retention_ms,
        unique_key: job.unique_key.map(String::into_bytes),
        unique_window_ms: job.unique_window_ms,
        tags: job.tags,
        pending: job.pending,
        ..Default::default()
    };
    Ok(if job.encrypted { encrypt_envelope(&keyring()?, envelope)? } else { envelope })
}

/// Returns the id and payload of each job that got the outcome.
async fn take(store: &impl Inspect, request: Take) -> Result<Value> {
    let is_crash = request.outcome == "crash";
    let lease_ms = if is_crash { 1 } else { request.lease_ms.unwrap_or(86_400_000) };
    let mut claims = Vec::new();
    loop {
        let admission = AdmitRequest {
            worker: request.worker.clone(),
            lease_id: "harness".into(),
            queues: request.queues.clone(),
            capacity: BATCH as u32,
            lease: Duration::from_millis(lease_ms),
            quantum: BATCH as i64,
        };
        let before = claims.len();
        claims.extend(store.admit(admission).await?.into_iter().flat_map(|unit| unit.claims));
        if claims.len() - before < BATCH {
            break;
        }
    }
    let mut taken = Vec::new();
    for claim in claims {
        let job = claim.envelope;
        let lease =
            LeaseRef { job_id: job.id.clone(), lease_id: claim.lease_id, fence: claim.fence };
        if request.only.as_ref().is_some_and(|only| !only.contains(&job.id)) {
            store.ack(&lease, Outcome::RateLimited, None, None).await?;
            continue;
        }
        if !is_crash && request.outcome != "hold" {
            let outcome = Outcome::parse(&request.outcome).ok_or("unknown outcome")?;
            store.ack(&lease, outcome, request.error.as_deref(), request.delay_ms).await?;
        }
        taken.push(json!([job.id, String::from_utf8_lossy(&job.payload)]));
    }
    if is_crash {
        tokio::time::sleep(Duration::from_millis(5)).await;
        store.reclaim_expired(10_000).await?;
    }
    Ok(taken.into())
}
