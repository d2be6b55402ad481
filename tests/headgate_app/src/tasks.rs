//! The application's jobs. The worker and the decoder share their decoding.

use std::{collections::BTreeMap, io::stdin, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use headgate::{CodecError, Envelope, JobCtx, JobError, Registry, Task};
use headgate_crypto::{StaticKeyring, decrypt_envelope, register_encrypted};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::{Result, flag};

type Decoded<T> = std::result::Result<T, CodecError>;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Welcome {
    email: String,
    locale: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct WelcomeV1 {
    address: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct WelcomeV2 {
    email: String,
}

/// Always encrypted.
#[derive(Serialize, Deserialize, Task)]
#[task(kind = "card:charge")]
struct Charge {
    card: String,
}

/// The fault harness's job. It keeps every field, so that a changed payload shows.
#[derive(Serialize, Deserialize, JsonSchema, Task)]
#[task(kind = "runs.record")]
pub struct Recorded {
    #[serde(flatten)]
    fields: BTreeMap<String, serde_json::Value>,
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Decoded<T> {
    serde_json::from_slice(bytes).map_err(|error| CodecError::Malformed(error.to_string()))
}

impl Task for Welcome {
    const TYPE: &'static str = "email:welcome";
    const VERSION: u32 = 3;

    fn encode(&self) -> Decoded<Vec<u8>> {
        serde_json::to_vec(self).map_err(|error| CodecError::Malformed(error.to_string()))
    }

    fn decode(bytes: &[u8]) -> Decoded<Self> {
        parse(bytes)
    }

    fn upcast(version: u32, bytes: &[u8]) -> Decoded<Self> {
        let email = match version {
            1 if !flag("--without-v1") => parse::<WelcomeV1>(bytes)?.address,
            2 => parse::<WelcomeV2>(bytes)?.email,
            3 => return Self::decode(bytes),
            _ => return Err(CodecError::UnknownVersion(version)),
        };
        Ok(Self { email, locale: "en".into() })
    }
}

pub fn keyring() -> Result<StaticKeyring> {
    let id = if flag("--without-key") { "other" } else { "cards-2026" };
    Ok(StaticKeyring::new(id, BTreeMap::from([(id.into(), [7; 32])]))?)
}

pub async fn handle<T: Serialize>(job: JobCtx, task: T) -> std::result::Result<(), JobError> {
    if flag("--crash") {
        std::process::exit(70);
    }
    println!("{}", json!({"id": job.job_id(), "task": task}));
    Ok(())
}

pub fn registry() -> Result<Registry> {
    let mut registry = Registry::new();
    registry.register(handle::<Welcome>)?;
    registry.register(handle::<Recorded>)?;
    register_encrypted(&mut registry, Arc::new(keyring()?), handle::<Charge>)?;
    Ok(registry)
}

#[derive(Deserialize)]
struct Question {
    id: String,
    wire_name: String,
    version: Option<u32>,
    payload_base64: String,
}

pub fn decode() -> Result<()> {
    let keys = keyring()?;
    for line in stdin().lines() {
        let question: Question = serde_json::from_str(&line?)?;
        let job = Envelope {
            id: question.id,
            kind: question.wire_name,
            schema_version: question.version.unwrap_or(0),
            payload: STANDARD.decode(question.payload_base64)?,
            ..Default::default()
        };
        let answer = match job.kind.as_str() {
            Welcome::TYPE => verdict(Welcome::upcast(job.schema_version, &job.payload)),
            Recorded::TYPE => verdict(Recorded::upcast(job.schema_version, &job.payload)),
            Charge::TYPE => verdict(
                decrypt_envelope(&keys, &job)
                    .map_err(|error| CodecError::Malformed(error.to_string()))
                    .and_then(|plain| Charge::upcast(job.schema_version, &plain)),
            ),
            _ => json!({"verdict": "no-handler"}),
        };
        println!("{answer}");
    }
    Ok(())
}

fn verdict<T: Task>(decoded: Decoded<T>) -> serde_json::Value {
    match decoded {
        Ok(_) => json!({"verdict": "ok"}),
        Err(CodecError::UnknownVersion(version)) if version > T::VERSION => {
            json!({"verdict": "future-version"})
        }
        // The parser's own message may quote a value.
        Err(CodecError::Malformed(_)) => json!({"verdict": "undecodable", "detail": "malformed"}),
        Err(error) => json!({"verdict": "undecodable", "detail": error.to_string()}),
    }
}
