-- Written by dsw-agent 0.2.0: one pruned gap, one kept, and a planned hold.
BEGIN TRANSACTION;
CREATE TABLE checkpoint (id INTEGER PRIMARY KEY CHECK (id = 1), json TEXT NOT NULL, crc32 INTEGER);
INSERT INTO "checkpoint" VALUES(1,'{"created":1798552409.8759553,"anchor":{"boot_id":"12702146-513a-477e-a364-60cc35f6dce9","now":1151.251210374,"monotonic":1151.251210374,"wall":1798552411.2649379},"memory":{"last_request_id":2,"last_gap_id":2,"holders":{},"hold":null,"planned_hold":{"starts_at":1576801151.2511115,"hold":{"until":1576804751.2511115,"order":{"user":"owner","uid":0,"reason":"release"}}},"window":null,"external":null,"cooldown_until":1152.201239502,"gap":null,"recent_gaps":[[1149.996418573,1150.086715211],[1151.123475995,1151.201239502]]},"totals":{"gap_seconds":{"agent":0.16806014499979938},"idle_seconds":0.1654909069995938,"slots":{"completed":2},"gap_lengths":{"bounds":[1.0,5.0,15.0,30.0,60.0,120.0,300.0,600.0,660.0],"counts":{"0":2},"total":0.16806014499979938},"waits":{"bounds":[0.1,1.0,5.0,15.0,60.0,120.0,300.0,660.0,1800.0,3600.0],"counts":{"0":1,"1":1},"total":0.31009775500001524}},"gpu_utilization":{"value":null,"count":0},"pruned_until":1798552410.1004412}',2313371614);
CREATE TABLE gap_slots (
        gap INTEGER NOT NULL, slot INTEGER NOT NULL, PRIMARY KEY (gap, slot)
    ) WITHOUT ROWID;
INSERT INTO "gap_slots" VALUES(2,2);
CREATE TABLE gaps (
        id INTEGER PRIMARY KEY, cause TEXT NOT NULL, started REAL NOT NULL, ended REAL
    , gpu_utilization REAL);
INSERT INTO "gaps" VALUES(2,'agent',1.79855241113720202444e+09,1.79855241121496558188e+09,NULL);
CREATE TABLE slots (
        id INTEGER PRIMARY KEY, uid INTEGER NOT NULL, user TEXT NOT NULL, program TEXT NOT NULL,
        note TEXT NOT NULL, asked REAL NOT NULL, granted REAL, ended REAL, outcome TEXT
    , gpus TEXT);
INSERT INTO "slots" VALUES(2,0,'serving','','',1.79855241095317101482e+09,1.79855241117548942568e+09,1.79855241117662024499e+09,'completed',NULL);
CREATE INDEX gaps_by_end ON gaps (ended);
CREATE INDEX slots_by_asking ON slots (asked);
CREATE INDEX gap_slots_by_slot ON gap_slots (slot);
COMMIT;
PRAGMA user_version = 3;
