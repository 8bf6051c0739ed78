CREATE TABLE public.dedupe_keys (
    id bytea NOT NULL,
    fingerprint bytea,
    expires_at bigint,
    status integer,
    header text,
    body bytea,
    caller bytea,
    content bytea,
    voided boolean,
    awaits text,
    retention bigint
);
CREATE TABLE public.dedupe_outbox (
    id text NOT NULL,
    method text NOT NULL,
    url text NOT NULL,
    header text NOT NULL,
    body bytea,
    created_at bigint NOT NULL,
    due_at bigint,
    retry_until bigint,
    attempts integer DEFAULT 0 NOT NULL,
    last_error text DEFAULT ''::text NOT NULL,
    lane text DEFAULT ''::text NOT NULL,
    topic text DEFAULT ''::text NOT NULL,
    leases bigint DEFAULT 0 NOT NULL,
    doubts integer DEFAULT 0 NOT NULL,
    ordering_key text DEFAULT ''::text NOT NULL,
    "position" bigint DEFAULT 0 NOT NULL,
    on_answer text DEFAULT ''::text NOT NULL,
    state bytea,
    declines text DEFAULT ''::text NOT NULL,
    waiter bytea,
    answer_status integer DEFAULT 0 NOT NULL,
    answer_header text DEFAULT ''::text NOT NULL,
    answer_body bytea
);
CREATE TABLE public.dedupe_queues (
    ordering_key text NOT NULL,
    last_position bigint NOT NULL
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
INSERT INTO public.dedupe_keys VALUES ('\xbb928df3fa5914c2e8993acf1bd92793cacffd552a5229dc98703f8d4851e041', '\x6c027463c14fdedfb471166377556ae050c9a2c679dff936fa8dbac3b9aaf637', 8106757117633, 201, 'Location=%2Forders%2F1', '\x6a736f6e', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\x6d8e39d41f99de54d4b8e95a7ae69b408ada9c4d3c3929bac6e64c56910cce81', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xa1bc11455a3068f0d3df3cc430afd019e6b1d059ad3ca5f36389d5d2e889cc40', '\x0e68106ae58e74561a73aeeaeaa3e4832a627892ca3b0cc7d384ac7b4d1e5d74', 8106757117640, 201, 'Location=%2Forders%2F1', '\x6a736f6e2d61732d666f726d', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\xfb331eda6444cfb5d00e8327bd908d068cf9e18d9cf2567d742acbe8a6b7375d', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x590f38fce562e6c4e6ccab9b3ca2bdf91edd9f9a1bce528cc7b0852553fe76d3', '\x77fe0fc878c5a04c61e01b521b663d82db5ae7f923597883e3db8ebc1b9d872c', 8106757117642, 201, 'Location=%2Forders%2F1', '\x666f726d', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xf60db25a26f23180b126ed83263c0250b65f511cc7ed9ee11450c5ad4ffecb35', '\xadd3ed0ce6f437a91714da7221788ad7aa4f6b5fe20892b1bf2b8a33735ec6a5', 8106757117652, 201, 'Location=%2Forders%2F1', '\x6d756c746970617274', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\x0e805733cf7f1ce57003f4012ed2efab07ef3c107ed42301b1db2741620c0f22', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x5cc62033ce1a0596c3d6c4f2bd844fb0f041264e7a0a81a594e6a68931a91fc6', '\xc2051283f4580b3ed32373a071456987e8a6fc760b1202b52c8c1b162471a75c', 8106757117659, 201, 'Location=%2Forders%2F1', '\x7175657279', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x1328161bbbc2cc2087fa25b720b3565b46370e2ce8fab4a65574e3d67a5d49d1', NULL, 8106757117661, 201, 'Location=%2Forders%2F1', '\x637573746f6d', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\xcd10bf9b761cf147a4b74fa63843bf6bcbe67af2b6cd5ae91cc9433a20c140c5', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xabfca1710b513bd9c533c6429e7e19ebf1ff96eef49929fb101a9544d3a8287a', '\x5db3e19207d684f116c2da65fcaa5af8e0e3692524ebc9cdcd13307bc850e839', 8106757117664, 201, 'Location=%2Forders%2F1', '\x2271756f746564205c226b65795c22205c5c22', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xcbe5cd8e316fdd6f958e4f5ee23e6ad765cb364849bcf28cc90413173a277568', '\x5db3e19207d684f116c2da65fcaa5af8e0e3692524ebc9cdcd13307bc850e839', 8106757117668, 201, 'Location=%2Forders%2F1', '\x626172653b763d31', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xd5d051fd878d2fedb4800b251a08c25f4447b59ed011a595a8f392f202105fed', '\x7dec36ef1b9ee221518b30bc4f06e1fbb19f7a8b8ae53feb152ca6e55db74c5d', 8106757117672, 201, 'Location=%2Forders%2F1', '\x6172726179732d323030', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\x957b3226067365a9c1332d8e6407634785434cf35077cd28e893dea06243a122', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x00a4f4c3d420918dff05aa0ae94a18c097ce1a1a4880bb2bc7e5b3ab3709eff6', '\x07d9bf50a35eaaf894fdb8bb625fe8154c59c340b143fca9a631ccb5d88d51b0', 8106757117676, 201, 'Location=%2Forders%2F1', '\x6f626a656374732d323030', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\x194d5e7973db88379cfeedb20177aedbb90c5c67685fa8ed1a356f072bc81b4c', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xa45b4e6e77b52b17543311530b24da26894e4850611cc021cffb97da5db22948', '\xf35fed1b0203b14d5eb7f78a2e9ae51e8c0a3b5d0064f522916457ec7718d028', 8106757117680, 201, 'Location=%2Forders%2F1', '\x6172726179732d32303030', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\x4c8d1509c1919215e6a1fb003b07cc6142ba36d31a3b1c01f30ef47efd5de0c2', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x813155a800424e6f1150bd1087f7d48fcdff3b4cfd1df3ddc4b61d5751353e51', '\xbcd3a7bfdb7e5829815ea71ecbc8a45b7be1747249380ef5a6e997a0ab60594c', 8106757117691, 201, 'Location=%2Forders%2F1', '\x6f626a656374732d32303030', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\x5be451eb1c7011439fe5d857bbb6c46f7b1df94a8371dea367900655fb2df9ce', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xa61769a4d9d2de3af3b49833c75fb4a3d54681e46b0b6a03df35f61964bb086f', '\xe95162199f7c88895dc2f317a03b54fb1ec302bcf6fe8936249aecbc2d4243c9', 8106757117723, 201, 'Location=%2Forders%2F1', '\x6172726179732d39393930', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\x53adba9d497827360e4bb5f3da1ea3a9a4b6d67f388abff191dde2af96d7fb85', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xe544ff3d7799ad9925e2e89faa56bb998adde29f5f5bd29d41a48bc810ab1772', '\x03cfabe22ca873594cd76457888996a062b8a93e2af8f1ffd5d1f2c72334b478', 8106757117813, 201, 'Location=%2Forders%2F1', '\x6f626a656374732d39393930', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', '\xff9b9f5412eafd61fc9cd417f8a8889d99f8ba476edb5ef4a1fb1964aa348e5f', NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x6284d251a58dc570ca70df5ebdc286083def0ba93972b65f103c7052a1913671', '\x276fe6b7bb4007ef215b921c3b423ba9bb6c765ad84b5978b7606556dd6e4363', 8106757117821, 402, 'Content-Type=text%2Fplain%3B+charset%3Dutf-8&X-Content-Type-Options=nosniff', '\x6465636c696e65640a', '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x176216344bcab31928f1b701475d0da99dea350cc9664651656867dbb59b98b9', NULL, NULL, NULL, NULL, NULL, '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', NULL, true, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xbcee211cec06145e4d7eceb0277aad6e7204acc4e5437e1c9db87a0acb0c603c', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x04acc9f6fd2e7d5c6551d7af6bb18cdbb3d023996711472b58b1d31134769c85', '\x3dadcb833099b39b1690129ddbf81ed3875e4ba1027e9a4c1b8e37b62815a0e7', NULL, 402, '', '\x', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x22da0bf24ec7a18d0f15d079ffa6ba0ed6d53b85005922da6333612bb32acce6', '\x04e208be528ee2f928bfb77d396e88db63b2b08d42ebdde19cc73b1157d4b2d5', NULL, 201, '', '\x', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x7012542b6e77779a2b8b02c1accd4150a3f077819280bdeab8da68f24236573a', '\x927d81e2f2937d400ddc67dc09bbe4c6967804aac4af419b93198cd5c3cde21f', NULL, 401, '', '\x', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xb78fe76a1c6a6775cc571c2ab9c499397bf43d9180586e4ec124c36eb58fd53b', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x3132d0a6d9457f2767f73fb6b50ee26152167916ca7e99eb2462406ffa781bb8', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\xf878b182370657e269f3220d54c726d199907581f3bf4d44b8b335d58f46caaf', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.dedupe_keys VALUES ('\x75c90883b8f77c6e3c15fa3b25b12673e5ebc566baf5cd0b7fb3ce8c85b9e8a8', '\x276fe6b7bb4007ef215b921c3b423ba9bb6c765ad84b5978b7606556dd6e4363', NULL, NULL, NULL, NULL, '\x2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8', NULL, NULL, '97f8f215-80e9-425e-8339-9d3aa7797c1b', 6307199999996);
INSERT INTO public.dedupe_keys VALUES ('\xf2108fb9fdbeb633105e08d532fbc66375aae6f1398ff261fd3820a93202fe83', '\x14cac3dc8844c2d3cd2b851486f8562f03d7c5b65bfb7cc5ebda3a1b007018ce', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'ad5464e5-df52-43b6-94d7-c73d37e71c92', NULL);
INSERT INTO public.dedupe_outbox VALUES ('df3e8b73-b31e-47af-9005-4e3707fe8684', 'POST', 'http://receiver.invalid/rejected', '', NULL, 1799557118369, NULL, 1799557119277, 1, 'status 400 Bad Request', 'http://receiver.invalid', '', 2, 0, 'order-1', 1, '', NULL, '', NULL, 0, '', NULL);
INSERT INTO public.dedupe_outbox VALUES ('86e927ef-75a6-45a2-81e5-5a4537d96bb4', 'POST', 'http://receiver.invalid/expired', '', NULL, 1799557118369, NULL, 1799557119277, 1, 'status 500 Internal Server Error', 'http://receiver.invalid', '', 4, 1, '', 0, '', NULL, '', NULL, 0, '', NULL);
INSERT INTO public.dedupe_outbox VALUES ('e6223532-8d98-4351-97a3-be40c3b205c5', 'POST', 'http://receiver.invalid/answered', '', NULL, 1799557118369, NULL, 1799557119277, 2, 'the function note failed: broken', 'http://receiver.invalid
note', '', 4, 1, '', 0, 'note', '\x616e737765726564', '', NULL, 201, '', '\x');
INSERT INTO public.dedupe_outbox VALUES ('4d79e162-a8b4-4f87-b8a8-e1ef7c5684a3', 'POST', 'http://receiver.invalid/retried', '', NULL, 1799557119357, 1799557120280, 7476037119365, 1, 'status 503 Service Unavailable', 'http://receiver.invalid', '', 2, 1, '', 0, '', NULL, '', NULL, 0, '', NULL);
INSERT INTO public.dedupe_outbox VALUES ('269919b2-b151-4a50-9ef3-4d5032a0b6d5', 'PUT', 'http://receiver.invalid/pending', 'X-Note=a+b', '\x626f6479', 1799557119378, 1799557119378, NULL, 0, '', 'http://receiver.invalid', '', 0, 0, '', 0, '', NULL, '', NULL, 0, '', NULL);
INSERT INTO public.dedupe_outbox VALUES ('9fa57eed-df7b-46e1-aef6-ea724d152edc', 'POST', 'http://receiver.invalid/blocked', '', NULL, 1799557119382, 9223372036854775807, NULL, 0, '', 'http://receiver.invalid', '', 0, 0, 'order-1', 2, '', NULL, '', NULL, 0, '', NULL);
INSERT INTO public.dedupe_outbox VALUES ('dece5fc7-59ca-47d1-896b-4962c0f9e319', 'POST', '', '', '\x73686970706564', 1799557119383, 1799557119383, NULL, 0, '', 'topic:orders', 'orders', 0, 0, '', 0, '', NULL, '', NULL, 0, '', NULL);
INSERT INTO public.dedupe_outbox VALUES ('97f8f215-80e9-425e-8339-9d3aa7797c1b', 'POST', 'http://receiver.invalid/awaited', '', NULL, 1799557119386, 1799557119386, NULL, 0, '', 'http://receiver.invalid
pass', '', 0, 0, '', 0, 'pass', NULL, '', '\x75c90883b8f77c6e3c15fa3b25b12673e5ebc566baf5cd0b7fb3ce8c85b9e8a8', 0, '', NULL);
INSERT INTO public.dedupe_outbox VALUES ('ad5464e5-df52-43b6-94d7-c73d37e71c92', 'POST', 'http://receiver.invalid/interrupted', '', NULL, 1799557120387, 1799557120387, NULL, 0, '', 'http://receiver.invalid
dedupe.Send', '', 0, 0, '', 0, 'dedupe.Send', NULL, '', '\xf2108fb9fdbeb633105e08d532fbc66375aae6f1398ff261fd3820a93202fe83', 0, '', NULL);
INSERT INTO public.dedupe_queues VALUES ('order-1', 2);
INSERT INTO public.dedupe_schema VALUES (1);
INSERT INTO public.dedupe_schema VALUES (2);
INSERT INTO public.effects VALUES ('billing/1');
INSERT INTO public.effects VALUES ('order');
INSERT INTO public.uniques VALUES (1);
ALTER TABLE ONLY public.dedupe_keys
    ADD CONSTRAINT dedupe_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.dedupe_outbox
    ADD CONSTRAINT dedupe_outbox_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.dedupe_queues
    ADD CONSTRAINT dedupe_queues_pkey PRIMARY KEY (ordering_key);
ALTER TABLE ONLY public.dedupe_schema
    ADD CONSTRAINT dedupe_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.uniques
    ADD CONSTRAINT uniques_pkey PRIMARY KEY (n);
CREATE INDEX dedupe_keys_expiry ON public.dedupe_keys USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX dedupe_outbox_due ON public.dedupe_outbox USING btree (lane, due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX dedupe_outbox_order ON public.dedupe_outbox USING btree (ordering_key, "position") WHERE ("position" > 1);
CREATE INDEX dedupe_outbox_undelivered ON public.dedupe_outbox USING btree (created_at, id) WHERE (due_at IS NULL);
