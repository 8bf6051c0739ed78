package dedupe_test

import (
	"context"
	"fmt"
	"log"

	"github.com/idemhttp/idem/dedupe"
)

func ExampleStore_RequeueAll() {
	ctx := context.Background()
	store, remove := openShop(ctx)
	defer remove()

	requeuedCount, skippedCount, err := store.RequeueAll(ctx, dedupe.CallFilter{
		Status:        dedupe.CallDead,
		Queues:        []string{"webhooks"},
		ErrorContains: "status 404",
	})
	if err != nil {
		log.Print(err)
	}
	fmt.Println("requeued", requeuedCount, "and skipped", skippedCount)
}
