//! The system's NSS database: PKCS #11 objects in SQLite, with a column for each attribute.

use std::{io, ops::RangeInclusive};

use rusqlite::{Connection, MAIN_DB, params_from_iter};

use super::Certificate;
use crate::rootfs::patch::Patch;

pub(super) const DIRECTORY: &str = "/etc/pki/nssdb";

const CLASS: u32 = 0x0;
const TOKEN: u32 = 0x1;
const PRIVATE: u32 = 0x2;
const LABEL: u32 = 0x3;
const VALUE: u32 = 0x11;
const CERTIFICATE_TYPE: u32 = 0x80;
const ISSUER: u32 = 0x81;
const SERIAL_NUMBER: u32 = 0x82;
const SUBJECT: u32 = 0x101;
const ID: u32 = 0x102;
const MODIFIABLE: u32 = 0x170;
const TRUST_SERVER_AUTH: u32 = 0xce53_6358;
const TRUST_CLIENT_AUTH: u32 = 0xce53_6359;
const TRUST_CODE_SIGNING: u32 = 0xce53_635a;
const TRUST_EMAIL_PROTECTION: u32 = 0xce53_635b;
const TRUST_STEP_UP_APPROVED: u32 = 0xce53_6360;
const CERTIFICATE_SHA1: u32 = 0xce53_63b4;

const CLASS_CERTIFICATE: &[u8] = &1_u32.to_be_bytes();
const CLASS_TRUST: &[u8] = &0xce53_4353_u32.to_be_bytes();
const X509: &[u8] = &0_u32.to_be_bytes();
const TRUSTED_DELEGATOR: &[u8] = &0xce53_4352_u32.to_be_bytes();
const MUST_VERIFY: &[u8] = &0xce53_4353_u32.to_be_bytes();
const TRUE: &[u8] = &[1];
const FALSE: &[u8] = &[0];

/// The attributes that NSS expects a column for, whether or not an object has them.
#[rustfmt::skip]
const COLUMNS: [RangeInclusive<u32>; 23] = [
    0x0..=0x3, 0x10..=0x12, 0x80..=0x8b, 0x90..=0x90, 0x100..=0x10c, 0x110..=0x111, 0x120..=0x129,
    0x130..=0x134, 0x160..=0x166, 0x170..=0x170, 0x180..=0x181, 0x200..=0x202, 0x210..=0x210,
    0x300..=0x302, 0x400..=0x406, 0x480..=0x482, 0x500..=0x503, 0x4000_0211..=0x4000_0212,
    0x8000_0001..=0x8000_0001, 0xce53_4351..=0xce53_4374, 0xce53_6351..=0xce53_6360,
    0xce53_63b4..=0xce53_63b5, 0xd5a0_db00..=0xd5a0_db00,
];

type Object = Vec<(u32, Vec<u8>)>;

pub(super) fn install(roots: &[Certificate], patch: &Patch) -> io::Result<()> {
    let objects: Vec<Object> = roots.iter().flat_map(objects_of).collect();
    // The key database has no password entry, so NSS asks for no signature on the trust objects.
    for (file, table, objects) in
        [("cert9.db", "nssPublic", &objects[..]), ("key4.db", "nssPrivate", &[])]
    {
        let contents = database(table, objects).map_err(io::Error::other)?;
        patch.write(&format!("{DIRECTORY}/{file}"), contents)?;
    }
    Ok(())
}

/// The certificate, and the statement that it may vouch for servers and for nothing else.
fn objects_of(root: &Certificate) -> [Object; 2] {
    let label = root.label();
    let fingerprint = root.fingerprint();
    let object = |own: &[(u32, &[u8])]| {
        let shared = [
            (TOKEN, TRUE),
            (PRIVATE, FALSE),
            (MODIFIABLE, TRUE),
            (LABEL, label.as_bytes()),
            (ISSUER, &root.issuer),
            (SERIAL_NUMBER, &root.serial),
        ];
        shared.iter().chain(own).map(|(attribute, value)| (*attribute, value.to_vec())).collect()
    };
    [
        object(&[
            (CLASS, CLASS_CERTIFICATE),
            (CERTIFICATE_TYPE, X509),
            (ID, &fingerprint),
            (SUBJECT, &root.subject),
            (VALUE, &root.der),
        ]),
        object(&[
            (CLASS, CLASS_TRUST),
            (CERTIFICATE_SHA1, &fingerprint),
            (TRUST_SERVER_AUTH, TRUSTED_DELEGATOR),
            (TRUST_CLIENT_AUTH, MUST_VERIFY),
            (TRUST_CODE_SIGNING, MUST_VERIFY),
            (TRUST_EMAIL_PROTECTION, MUST_VERIFY),
            (TRUST_STEP_UP_APPROVED, FALSE),
        ]),
    ]
}

fn database(table: &str, objects: &[Object]) -> rusqlite::Result<Vec<u8>> {
    let column = |attribute: u32| format!(", a{attribute:x}");
    let mut database = Connection::open_in_memory()?;
    let columns: String = COLUMNS.into_iter().flatten().map(column).collect();
    database.execute_batch(&format!("CREATE TABLE {table} (id PRIMARY KEY{columns})"))?;
    for (id, object) in (1..).zip(objects) {
        let names: String = object.iter().map(|(attribute, _)| column(*attribute)).collect();
        let places = ", ?".repeat(object.len());
        database.execute(
            &format!("INSERT INTO {table} (id{names}) VALUES ({id}{places})"),
            params_from_iter(object.iter().map(|(_, value)| value)),
        )?;
    }
    Ok(database.serialize(MAIN_DB)?.to_vec())
}
