//! The registered ports of common protocols other than HTTP.

use crate::Port;

const OTHER_PROTOCOLS: [(&str, &[u16]); 17] = [
    ("AMQP", &[5671, 5672]),
    ("Cassandra", &[9042]),
    ("FTP", &[21]),
    ("git's own protocol", &[9418]),
    ("IMAP", &[143, 993]),
    ("Kafka", &[9092]),
    ("LDAP", &[389, 636]),
    ("memcached", &[11211]),
    ("MongoDB", &[27017]),
    ("MQTT", &[1883, 8883]),
    ("MySQL", &[3306]),
    ("Oracle Database", &[1521]),
    ("PostgreSQL", &[5432]),
    ("Redis", &[6379]),
    ("SMTP", &[25, 465, 587]),
    ("SQL Server", &[1433]),
    ("SSH", &[22]),
];

/// Each port with its protocol's name.
pub(super) fn ports() -> impl Iterator<Item = (&'static str, Port)> {
    OTHER_PROTOCOLS.iter().flat_map(|(protocol, ports)| {
        ports.iter().filter_map(move |port| Some((*protocol, Port::new(*port)?)))
    })
}
