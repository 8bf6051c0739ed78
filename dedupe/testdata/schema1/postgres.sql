CREATE TABLE public.dedupe_keys (
    id bytea NOT NULL,
    fingerprint bytea,
    expires_at bigint,
    status integer,
    header text,
    body bytea
);
CREATE TABLE public.dedupe_outbox (
    id text NOT NULL,
    method text NOT NULL,
    url text NOT NULL,
    header text NOT NULL,
    body bytea,
    created_at bigint NOT NULL,
    due_at bigint,
    send_until bigint,
    attempts integer DEFAULT 0 NOT NULL,
    last_error text DEFAULT ''::text NOT NULL
);
CREATE TABLE public.dedupe_schema (
    version integer NOT NULL
);
CREATE TABLE public.effects (
    name text NOT NULL
);
CREATE TABLE public.uniques (
    n integer NOT NULL
);
INSERT INTO public.dedupe_keys VALUES ('\xbb928df3fa5914c2e8993acf1bd92793cacffd552a5229dc98703f8d4851e041', '\x0e68106ae58e74561a73aeeaeaa3e4832a627892ca3b0cc7d384ac7b4d1e5d74', 8106579467511, 201, '', '\x72756e2031');
INSERT INTO public.dedupe_keys VALUES ('\xf5b6a12c80f421df9ef7c66ba15f29ae4dd7f0b3af5d632b540191e8979bb0f0', '\x5db3e19207d684f116c2da65fcaa5af8e0e3692524ebc9cdcd13307bc850e839', 8106579467514, 201, '', '\x72756e2032');
INSERT INTO public.dedupe_keys VALUES ('\x6284d251a58dc570ca70df5ebdc286083def0ba93972b65f103c7052a1913671', '\x276fe6b7bb4007ef215b921c3b423ba9bb6c765ad84b5978b7606556dd6e4363', 8106579467522, 402, 'Content-Type=text%2Fplain%3B+charset%3Dutf-8&X-Content-Type-Options=nosniff', '\x6465636c696e65640a');
INSERT INTO public.dedupe_keys VALUES ('\xbcee211cec06145e4d7eceb0277aad6e7204acc4e5437e1c9db87a0acb0c603c', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x5d692a1e3a253938b1481a6933dbef368cb65f7b3f5dcf080f21f11400e6e647', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x12b1b8a433d00c29cde1b35cdb9e315c9ba47e8309ac0a2babef9249021ed460', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_outbox VALUES ('ae1e276b-14de-45b4-ac74-57328d979a14', 'POST', 'http://receiver.invalid/kept', '', NULL, 1799379467526, NULL, 1799379467526, 3, 'status 400');
INSERT INTO public.dedupe_outbox VALUES ('3f0c2aa6-9e6e-4571-9d6c-56ecf98e5fff', 'POST', 'http://receiver.invalid/due', '', '\x647565', 1799379467529, 1799379467529, NULL, 0, '');
INSERT INTO public.dedupe_schema VALUES (1);
INSERT INTO public.effects VALUES ('{"b": 1, "a": 2}');
INSERT INTO public.effects VALUES ('plain');
INSERT INTO public.effects VALUES ('billing/1');
INSERT INTO public.uniques VALUES (1);
ALTER TABLE ONLY public.dedupe_keys
    ADD CONSTRAINT dedupe_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.dedupe_outbox
    ADD CONSTRAINT dedupe_outbox_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.dedupe_schema
    ADD CONSTRAINT dedupe_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.uniques
    ADD CONSTRAINT uniques_pkey PRIMARY KEY (n);
CREATE INDEX dedupe_keys_expiry ON public.dedupe_keys USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX dedupe_outbox_due ON public.dedupe_outbox USING btree (due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX dedupe_outbox_undelivered ON public.dedupe_outbox USING btree (created_at, id) WHERE (due_at IS NULL);
