//! A DNS response that is encoded once, and then patched with each query's id, case and TTL.

use hickory_proto::{
    ProtoError,
    op::{Message, OpCode, Query, ResponseCode},
    rr::Record,
};

/// The largest UDP answer that crosses any IPv6 path whole.
pub(crate) const MAX_DATAGRAM: u16 = 1232;
const HEADER: usize = 12;
/// An OPT record with no options.
const EDNS: [u8; 11] = [0, 0, 41, (MAX_DATAGRAM >> 8) as u8, MAX_DATAGRAM as u8, 0, 0, 0, 0, 0, 0];

#[derive(Debug)]
pub(crate) struct Template {
    bytes: Vec<u8>,
    ttl_offsets: Vec<usize>,
}

impl Template {
    pub(super) fn new(
        question: Query,
        code: ResponseCode,
        answers: Vec<Record>,
        soa: Option<Record>,
    ) -> Result<Self, ProtoError> {
        let mut message = Message::response(0, OpCode::Query);
        message.metadata.response_code = code;
        message.metadata.recursion_available = true;
        message.queries = vec![question];
        message.answers = answers;
        message.authorities = Vec::from_iter(soa);
        let mut with_ttl = |ttl| {
            message
                .answers
                .iter_mut()
                .chain(&mut message.authorities)
                .for_each(|record| record.ttl = ttl);
            message.to_vec()
        };
        // The two encodings differ in the first byte of each TTL, and nowhere else.
        let bytes = with_ttl(0)?;
        let other = with_ttl(1 << 24)?;
        let ttl_offsets = (0..bytes.len()).filter(|at| bytes.get(*at) != other.get(*at)).collect();
        Ok(Self { bytes, ttl_offsets })
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// `empty` is the reply with no records, to the same question in the client's own spelling.
    pub(crate) fn fill(&self, empty: &Message, ttl: u32) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes.len() + EDNS.len());
        bytes.extend_from_slice(&self.bytes);
        bytes[..2].copy_from_slice(&empty.id.to_be_bytes());
        bytes[2] |= u8::from(empty.recursion_desired);
        bytes[3] |= u8::from(empty.checking_disabled) << 4;
        let mut at = HEADER;
        for label in empty.queries.iter().flat_map(|question| question.name.iter()) {
            bytes[at + 1..][..label.len()].copy_from_slice(label);
            at += 1 + label.len();
        }
        for at in &self.ttl_offsets {
            bytes[*at..][..4].copy_from_slice(&ttl.to_be_bytes());
        }
        if empty.edns.is_some() {
            bytes[HEADER - 1] = 1;
            bytes.extend_from_slice(&EDNS);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::{
        op::Edns,
        rr::{Name, RData, RecordType, rdata::CNAME},
    };

    use super::*;

    #[test]
    fn a_filled_template_reads_as_the_reply_to_that_query() {
        let name = |text| Name::from_ascii(text).unwrap();
        let question = |text| Query::query(name(text), RecordType::A);
        let records = vec![
            Record::from_rdata(name("www.example."), 5, RData::CNAME(CNAME(name("cdn.example.")))),
            Record::from_rdata(name("cdn.example."), 9, RData::A("192.0.2.1".parse().unwrap())),
        ];
        let template =
            Template::new(question("www.example."), ResponseCode::NoError, records.clone(), None)
                .unwrap();
        let mut empty = Message::response(0xbeef, OpCode::Query);
        empty.metadata.recursion_desired = true;
        empty.edns = Some(Edns::new());
        empty.add_query(question("wWw.eXample."));

        let reply = Message::from_vec(&template.fill(&empty, 300)).unwrap();
        assert_eq!(
            (reply.id, reply.recursion_desired, reply.max_payload()),
            (0xbeef, true, MAX_DATAGRAM)
        );
        assert_eq!(reply.queries[0].name.to_ascii(), "wWw.eXample.");
        assert_eq!(reply.answers, records);
        assert!(reply.answers.iter().all(|record| record.ttl == 300));
    }
}
