package main

const usage = `idemcheck tests whether an API honors idempotency keys.
It sends real writes, after a confirmation prompt. Use a sandbox.

  idemcheck -H 'Authorization: Bearer TOKEN' -d '{"amount":1}' \
    --other-data '{"amount":2}' https://api.example.com/charges

Choose a write that the API accepts many times, and that returns a new ID.

The request, as in curl:
  -X, --request METHOD    default POST
  -H, --header 'N: V'     repeatable; @FILE reads one header from each line
  -d, --data BODY         @FILE reads a file, and @- standard input;
                          a JSON body is sent as application/json
      --data-binary BODY  the same, but preserves a file's line breaks
      --data-raw BODY     the same, but @ is not special
      --json BODY         the same as --data-binary, with JSON headers
  -F, --form NAME=TEXT    a field of a multipart form; repeatable; NAME=@FILE
                          uploads a file, and NAME=<FILE reads the text
      --form-string N=T   the same, but the text is literal
  -u, --user NAME:PASS    basic authentication
  -k, --insecure          do not verify the server's certificate
      --cacert FILE       trust the certificates in this PEM file
  -m, --max-time SECONDS  timeout for each request; default 30

The checks:
      --other-data BODY   a second valid body, or @FILE; required for a pass
      --other-form N=TEXT the same for -F: a field that differs; repeatable
      --key-header NAME   default Idempotency-Key
      --quote-key         send keys in double quotes, as the IETF draft specifies
      --ignore FIELD      a response field that may differ in a replay, such
                          as meta.server; repeatable
      --json              with no body after it: print the report as JSON
  -y, --yes               skip the confirmation prompt
  -h, --help              print this help

Exit status: 0 honored, 1 not honored, 2 inconclusive or usage error.
`
